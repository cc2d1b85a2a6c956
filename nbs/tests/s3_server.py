"""moto's S3 server on loopback. It prints its port, and obeys the lines `down` and `up` until its input ends.

While it is down, connections are refused, and its buckets are kept. It adds a letter to the file `argv[1]` as each
change to a run begins: `L` for a large upload, which it is slow to take in. It adds a line to `argv[2]` for an upload
that is cut short.
"""

import io
import logging
import sys
import threading
import time

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

moto = DomainDispatcherApplication(create_backend_app)


def app(request, respond):
    is_large = (length := int(request.get("CONTENT_LENGTH") or 0)) > 10**6
    if request["REQUEST_METHOD"] not in ("GET", "HEAD") and ".mirror" not in request["PATH_INFO"]:
        with open(sys.argv[1], "a") as file:
            file.write("L" if is_large else "s")
    time.sleep(0.03 * is_large)
    try:
        body = request["wsgi.input"].read(length)
    except OSError:
        body = b""
    if len(body) < length:  # which S3 refuses, and moto would store
        with open(sys.argv[2], "a") as file:
            print(request["PATH_INFO"], file=file)
        respond("400 Incomplete Body", [])
        return []
    return moto(request | {"wsgi.input": io.BytesIO(body)}, respond)


def serve(port):
    server = make_server("127.0.0.1", port, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server


logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
server = serve(0)
print(port := server.server_port, flush=True)
for line in sys.stdin:
    if line.strip() == "down":
        server.shutdown()
        server.server_close()
    else:
        server = serve(port)
    print("done", flush=True)
