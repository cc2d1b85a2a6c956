"A store that fails at will, machines with disks of their own, and the run that the mirror's tests share."

import contextlib
import datetime
import io
import os
import re
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import torch
from kit import Augmented, Net, fit, same, same_run, tmp

from trainlib import EMA, Callback, Run
from trainlib.remote.uploader import mirrors
from trainlib.store.folder import folder_at


class Shelf(fsspec.AbstractFileSystem):
    """`shelf://user:password@host/tmp/x` is the folder /tmp/x.

    As over SFTP, a file is seen while it is written, its time has whole seconds, and it has no checksum.
    `before(what, path)` may wait or raise, and `after(what, path)` is called while nothing else can change.
    """

    protocol, root_marker, blocksize = "shelf", "/", 2**16
    before = after = staticmethod(lambda what, path: None)
    lock = threading.RLock()

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.partition("://")[2].partition("/")[2].rstrip("/") if "://" in path else path

    @contextlib.contextmanager
    def _change(self, what, path):
        Shelf.before(what, path)
        with self.lock:
            yield
            Shelf.after(what, path)

    def info(self, path, **_):
        status = os.stat(path := self._strip_protocol(path))
        kind, changed = "directory" if os.path.isdir(path) else "file", int(status.st_mtime)
        return {"name": path, "size": status.st_size, "type": kind, "mtime": datetime.datetime.fromtimestamp(changed)}

    def ls(self, path, detail=True, **_):
        Shelf.before("list", path)
        with self.lock:
            return [self.info(f"{path}/{name}") for name in os.listdir(path)]

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def _open(self, path, mode="rb", **_):
        Shelf.before("read" if mode == "rb" else "write", path)
        return open(path, mode)

    def cat_file(self, path, **_):
        with self._open(path) as file:
            return file.read()

    def mv(self, old, new, **_):
        with self._change("arrive", new):
            os.replace(old, new)

    def cp_file(self, old, new, **_):
        Shelf.before("copy", old)
        Path(new).write_bytes(Path(old).read_bytes())

    def rm_file(self, path):
        with self._change("remove", path):
            os.unlink(path)


fsspec.register_implementation("shelf", Shelf, clobber=True)
PASSWORD = "hunter2-opensesame"


def shelf():
    "A new store's URL, and the folder behind it."
    return f"shelf://me:{PASSWORD}@host{(folder := tmp())}", folder


def hooked(**hooks):
    return mock.patch.multiple(Shelf, **{name: staticmethod(hook) for name, hook in hooks.items()})


def down(what, path):
    raise ConnectionError(f"no route to shelf://me:{PASSWORD}@host, as {PASSWORD}")


@contextlib.contextmanager
def machine(disk=None, beat=0.2, patience=30):
    "In the block, the cache is `disk` or an empty folder, and the mirror's clocks run fast."
    with (
        mock.patch.dict(os.environ, TRAINLIB_CACHE=str(disk := disk or tmp())),
        mock.patch("os.fsync", bool),
        mock.patch.multiple("trainlib.remote.heartbeat", HEARTBEAT_SECONDS=beat, MISSED_TO_READ=int(30 / beat)),
        mock.patch.multiple("trainlib.remote.remote_folder", POLL_SECONDS=0.05),
        mock.patch.multiple("trainlib.remote.client", FIRST_PAUSE=0.001),
        mock.patch("trainlib.remote.uploader.STUCK_SECONDS", 180),
        mock.patch.multiple(
            "trainlib.remote.uploader", LOOK_SECONDS=0.005, RECORD_SECONDS=2 * beat, PATIENCE_SECONDS=patience
        ),
    ):
        yield disk


def names_in(folder):
    "The files of a run that are not hidden."
    found = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
    return sorted(name for name in found if not re.search(r"(^|/)\.(?!metadata)", name))


def same_files(run, folder):
    "Assert that `folder` has the bytes of each of the run's local files, and no others."
    assert names_in(run.path) == names_in(folder), set(names_in(run.path)) ^ set(names_in(folder))
    other = [name for name in names_in(folder) if (run.path / name).read_bytes() != (folder / name).read_bytes()]
    assert not other, other


def same_remote_run(run, reference, numbered=True):
    "`same_run`, for a run whose files may have to be fetched."
    names = [path.name for path in reference.path.glob("*.pt") if numbered or not path.stem.isdigit()]
    for name in names:
        same(torch.load(folder_at(run.path).fetch(name)), torch.load(reference.path / name))
    same_run(run, reference)
    assert {**run.best, "seconds": 0} == {**reference.best, "seconds": 0}


def ballasted(size=0):
    "A model with `size` frozen numbers more."
    model = Net()
    model.ballast = torch.nn.Parameter(torch.arange(float(size)), requires_grad=False)
    return model


class Witness(Callback):
    "Keeps the losses that led to each snapshot in that snapshot."

    def __init__(self):
        self.losses = []

    def on_step(self, state):
        self.losses = [*self.losses[: state.step - 1], state.loss]

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Each(Callback):
    def __init__(self, f):
        self.on_step = f


class Regrets(Callback):
    "At steps 10 and 18, it goes back and passes over an earlier step, if it has not yet."

    def on_step(self, state):
        if (bad := {10: 6, 18: 11}.get(state.step)) and state.recorded.at(bad).outcome == 0:
            self.before(state)
            state.go_back([bad])
        self.after(state)

    def before(self, state): ...
    def after(self, state): ...


def cut_off(state):
    "The store goes down, once it has the newest snapshot. Use it in a block of `hooked(before=Shelf.before)`."
    mirrored(state)
    Shelf.before = staticmethod(down)


def printed(f, *args, **kwargs):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        f(*args, **kwargs)
    return text.getvalue()


def go(path, model=None, callbacks=(), **more):
    "24 steps, with a snapshot every 4, a schedule that follows the validations, and a best one before the last."
    settings = dict(
        epochs=3, run_valid_every_iters=32, chkpt_every_iters=64, lr=0.3, lr_schedule={"name": "plateau", "patience": 1}
    )
    model = Net() if model is None else model
    model.no_weight_decay = False  # with which the last validation is not the best
    return fit(path, model, Augmented(64), callbacks=[Witness(), EMA(0.5), *callbacks], **settings | more)


def written():
    "Wait until the local folder has the newest snapshot."
    for thread in threading.enumerate():
        if thread.name == "trainlib-writer":
            thread.join()


def mirrored(state):
    "Wait until the store has the newest snapshot."
    written()
    if uploader := mirrors.get(state.path):
        deadline = time.monotonic() + 60
        while uploader.has_news() or not uploader.is_idle:  # in the order in which a round changes them
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.002)


def is_closing():
    "Whether training is over, and only the uploads are waited for."
    return all(uploader.closing.is_set() for uploader in mirrors.values())


def reopened(url):
    "The run as a machine with an empty disk sees it."
    with machine():
        return Run(url)
