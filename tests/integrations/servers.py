"""Variants of the example model server: paced by the test, TLS, compressed, split, HTTP/2."""

import contextlib
import socket
import ssl
import threading
import zlib

from examples.model_server import Handler, ModelServer


def server_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


class PacedHandler(Handler):
    def setup(self):
        if self.server.tls:
            with contextlib.suppress(OSError):
                self.request.do_handshake()
        super().setup()

    def do_CONNECT(self):
        """Be the proxy and, through the tunnel, the server behind it."""
        self.send_response(200)
        self.end_headers()
        self.finish()
        self.request = self.server.tunnel.wrap_socket(self.request, server_side=True)
        super().setup()
        self.handle()
        self.request.close()
        self.close_connection = True

    def begin(self, status, content_type):
        self.compress = None
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        if self.server.encoding == "gzip":
            gzip = zlib.compressobj(wbits=31)
            self.compress = lambda data: gzip.compress(data) + gzip.flush(zlib.Z_SYNC_FLUSH)
            self.compress_end = gzip.flush
        elif self.server.encoding == "br":
            import brotli

            br = brotli.Compressor()
            self.compress = lambda data: br.process(data) + br.flush()
            self.compress_end = br.finish
        if self.compress:
            self.send_header("Content-Encoding", self.server.encoding)
        if self.server.until_close:
            self.send_header("Connection", "close")
        else:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def write(self, text):
        data = text.encode() if isinstance(text, str) else text
        data = self.compress(data) if self.compress else data
        size = self.server.split or len(data)
        for start in range(0, len(data), size):
            self.write_chunk(data[start : start + size])

    def write_chunk(self, data):
        if self.server.until_close:
            self.wfile.write(data)
        else:
            super().write_chunk(data)

    def end(self, text):
        self.write(text)
        if self.compress:
            self.write_chunk(self.compress_end())
        self.write_chunk(b"")

    def pause(self, seconds):
        """A slow reply and a stream of pings each wait for `server.tick()`, not for time."""
        while seconds and not self.server.ticks.acquire(blocking=False):
            super().pause(0.002)
        try:
            super().pause(seconds and 1e-6)
        except OSError:  # The client has left, so that tick was meant for a later request.
            self.server.ticks.release()
            raise

    def stall(self, ping=None):
        if ping:
            super().stall(ping)
        self.server.record_stall()
        while True:
            super().pause(1)


class PacedServer(ModelServer):
    """Set `encoding`, `split` or `until_close` to change how bodies are sent, and `tunnel` to
    a TLS context to serve as a proxy.
    """

    encoding = split = tunnel = None
    until_close = False

    def __init__(self, authority=None, handler=PacedHandler):
        super().__init__(handler=handler)
        self.ticks = threading.Semaphore(0)
        self.tls = None
        if authority:
            self.tls = server_context(authority)
            self.url = self.url.replace("http:", "https:")
            self.base_url = f"{self.url}/v1"

    def get_request(self):
        sock, peer = super().get_request()
        if self.tls:
            sock = self.tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return sock, peer

    def tick(self, count=1):
        self.ticks.release(count)


class Http2Server:
    """One cleartext HTTP/2 connection. It answers with headers, and then only when told."""

    def __init__(self):
        import h2.config
        import h2.connection

        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.streams = []
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._listener.close()

    def send(self, stream, data, *, end=False):
        with self._lock:
            self._h2.send_data(stream, data, end_stream=end)
            self._socket.sendall(self._h2.data_to_send())

    def _serve(self):
        import h2.events

        self._socket, _ = self._listener.accept()
        self._h2.initiate_connection()
        with self._socket, contextlib.suppress(OSError):
            while data := self._socket.recv(65536):
                with self._lock:
                    for event in self._h2.receive_data(data):
                        if isinstance(event, h2.events.RequestReceived):
                            self._h2.send_headers(event.stream_id, [(":status", "200")])
                            self.streams.append(event.stream_id)
                    self._socket.sendall(self._h2.data_to_send())
