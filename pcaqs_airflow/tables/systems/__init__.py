"""What a system's source and sink share: its URI, its connection and its errors."""
