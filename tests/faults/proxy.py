"""Loopback proxies that break what passes through them."""

import http.client
import socket
import socketserver
import struct
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSALS = {
    "InternalError": 500,
    "ServiceUnavailable": 503,
    "AccessDenied": 403,
    "ExpiredToken": 400,
}


def _reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class _S3Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.choose_fault(self.command, self.path)
        if fault in REFUSALS:
            text = f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()
            return self.answer(REFUSALS[fault], [("Content-Length", len(text))], text)
        self.close_connection = fault is not None
        if fault == "reset":
            return _reset(self.connection)
        if fault == "silence":
            return self.rfile.read()  # Until the client gives up.
        with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        if fault == "lost answer":
            return _reset(self.connection)
        kept = data[: len(data) // 2] if fault == "cut short" else data
        return self.answer(response.status, response.getheaders(), kept)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class S3Proxy(ThreadingHTTPServer):
    """`choose_fault(method, path)` names the fault that a request meets, if any."""

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _S3Request)
        self.upstream = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.mend()

    def mend(self):
        self.choose_fault = lambda method, path: None


class _Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            answers = threading.Thread(target=self.answer, args=(upstream,), daemon=True)
            answers.start()
            with suppress(OSError):
                while data := self.request.recv(2**16):
                    if self.server.cut_at and self.server.cut_at in data:
                        self.request.shutdown(socket.SHUT_RDWR)
                        if self.server.delivers:
                            upstream.sendall(data)
                        break
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_WR)
            answers.join()

    def answer(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**16):
                self.request.sendall(data)


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Drops a client that sends `cut_at`. If it `delivers`, the server still gets those bytes."""

    daemon_threads = True
    cut_at = None
    delivers = False

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Conversation)
        self.upstream, self.port = upstream_port, self.server_address[1]


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
