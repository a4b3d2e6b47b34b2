"""Which files a source has, and what their paths say."""
