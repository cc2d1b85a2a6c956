"""What the tests of Shards share: tars made by `tarfile`, a scratch folder, and an unreliable HTTP server."""

import base64
import io
import math
import os
import tarfile
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import torch
from filelock import lock_descriptor
from kit import quickly

from trainlib import Callback, Output, train

SCRATCH = tempfile.TemporaryDirectory()
os.environ["TRAINLIB_CACHE"] = f"{SCRATCH.name}/cache"
os.environ["no_proxy"] = "127.0.0.1"


def fresh():
    return Path(tempfile.mkdtemp(dir=SCRATCH.name)).resolve()


def tar_of(members, format=tarfile.PAX_FORMAT, mode="w"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode, format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def saved(data, name="a.tar"):
    path = fresh() / name
    path.write_bytes(data)
    return path


def numbered(counts, padding=0, mode="w", ending="tar"):
    "A folder of shards 000.tar..., in which sample i has the key i and the `cls` i."
    folder, first = fresh(), 0
    for s, count in enumerate(counts):
        members = [(f"{i}.cls", b"%d" % i + b" " * padding) for i in range(first, first + count)]
        (folder / f"{s:03}.{ending}").write_bytes(tar_of(members, mode=mode))
        first += count
    return folder


def raised(f, kind, *words):
    "The error that `f` must raise, with all the `words` in its message."
    try:
        f()
    except kind as error:
        assert all(str(word) in str(error) for word in words), (words, str(error))
        return error
    raise AssertionError(f"no {kind.__name__} with {words}")


def printed(error):
    return "".join(traceback.format_exception(error))


def batches_of(data, bs):
    "The batches that `train` hands to a task in one epoch."
    seen, model = {}, torch.nn.Linear(1, 1)

    def task(model, batch):
        seen["latest"] = batch
        return Output(loss=model.weight.sum() + model.bias.sum())

    class Keep(Callback):
        def on_step(self, state):
            seen[state.step] = seen.pop("latest")

    quickly(train, fresh(), model, data, None, task=task, bs=bs, epochs=1, seed=0, quiet=True, callbacks=[Keep()])
    return [batch for step, batch in seen.items() if step != "latest"]


def order_of(data, seed, bs):
    "The order that `train` would follow. It is internal, and the only way to look at any step of any process."
    return data._order(seed, bs)


def part_of(batch, rank, world):
    "What one of `world` processes takes of a batch."
    return batch[math.ceil(len(batch) * rank / world) : math.ceil(len(batch) * (rank + 1) / world)]


def read_epoch(data, bs, epoch=0, rank=0, world=1, start=0, stop=None, each=lambda: None):
    "The first field of the samples that one process loads, as train() does it."
    order, seen = order_of(data, 0, bs), []
    try:
        for i in range(start, stop or -(-len(data) // bs)):
            order.prefetch(epoch, i, rank, world)
            batch = order.batch(epoch, i)
            seen += [data[k][0] for k in part_of(batch, rank, world)]
            each()
    finally:
        order.close()
    return seen


def bytes_in(cache):
    "The bytes of shards in a cache, counted while no download can claim more."
    sizes = {}
    with suppress(FileNotFoundError), open(cache / "shards-v1/locks/room", "ab") as lock:
        lock_descriptor(lock.fileno(), poll_interval=0.005)
        for path in (cache / "shards-v1/tars").iterdir():
            with suppress(FileNotFoundError):
                sizes[path.stem] = path.stat().st_size
    return sum(sizes.values())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited a minute in vain"
        time.sleep(0.01)


def same(a, b):
    "Equal, with the same containers and types."
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same, a, b))
    return a.dtype == b.dtype and np.array_equal(a, b) if hasattr(a, "dtype") else a == b


class Handler(BaseHTTPRequestHandler):
    """Serves a folder. `faults[name]` lists what goes wrong with the next GETs of a file.

    That is a status, a status with its headers, 'drop' or 'stall'. `moved[name]` is where a file redirects to.
    """

    def log_message(self, *args):
        pass

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_HEAD(self):
        self.do_GET(head=True)

    def do_GET(self, head=False):
        site, url = self.server, urlsplit(self.path)
        name = unquote(url.path[1:])
        login = site.login and f"Basic {base64.b64encode(site.login.encode()).decode()}"
        if self.headers["Authorization"] != login or url.query != site.query or (head and not site.heads):
            return self.send_error(403)
        if name in site.moved:
            return self.answer(302, {"Location": site.moved[name]})
        if not (path := site.folder / name).is_file():
            return self.send_error(404)
        if not head:
            site.gets[name] += 1
            site.times.append(time.monotonic())
        fault = site.faults[name].pop(0) if site.faults[name] and not head else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        body = whole = path.read_bytes()
        if site.ranges and self.headers["Range"]:
            low, high = self.headers["Range"].removeprefix("bytes=").split("-")
            body = whole[int(low) : int(high or len(whole)) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {low}-{int(low) + len(body) - 1}/{len(whole)}")
        else:
            self.send_response(200)
        if site.ranges:
            self.send_header("Accept-Ranges", "bytes")
        if site.lengths:
            self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hash(whole)}"')
        self.end_headers()
        if not head:
            body = body[: len(body) // 2048 * 1024] if fault else body
            site.sent.append(len(body))
            with suppress(ConnectionError):
                self.wfile.write(body)
            if fault == "stall":
                site.over.wait()


@contextmanager
def serving(folder, login=None, query="", heads=True, ranges=False, lengths=True):
    site = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    vars(site).update(folder=folder, login=login, query=query, heads=heads, ranges=ranges, lengths=lengths)
    site.gets, site.faults, site.sent, site.over = Counter(), defaultdict(list), [], threading.Event()
    site.moved, site.times = {}, []
    site.request_queue_size = 64
    site.server_bind()
    site.server_activate()
    site.url = f"http://127.0.0.1:{site.server_port}"
    thread = threading.Thread(target=site.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield site
    finally:
        site.over.set()
        site.shutdown()
        site.server_close()
        thread.join()
