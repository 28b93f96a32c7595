import contextlib
import threading
from http.server import ThreadingHTTPServer

import lanewise as lw


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def read(uri):
    with lw.files.open_random_access(uri) as file:
        return file.read()


def write(uri, data, opener=lw.files.open_writable):
    with opener(uri) as file:
        file.append(data)
    return uri


def append(uri, data):
    return write(uri, data, lw.files.open_appendable)
