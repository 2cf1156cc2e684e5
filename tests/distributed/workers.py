"""Ranks over gloo that are forked from one process with torch already loaded, and the work that tests give them."""

import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
import time

import vpntk_dist
from support import exact_sums
from vpntk_dist.commands.cli import main
from vpntk_dist.common.ranks import Ranks, leave
from vpntk_dist.common.tensors import write_tensors
from vpntk_dist.engine.releasing import private_pass

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["vpntk_dist.commands.run.run", "timm", "webdataset", "torch._dynamo"])
PATIENCE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(size, work, /, *arguments, **options):
    port = free_port()
    # The fork server keeps the environment of whichever test started it.
    homes = {name: os.environ[name] for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME")}
    given = (size, port, homes, work, arguments, options)
    processes = [CONTEXT.Process(target=_rank, args=(r, *given)) for r in range(size)]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    """Each rank's exit status. Nothing stops the others when one dies, so they have to notice by themselves."""
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    hung = [process for process in processes if process.is_alive()]
    for process in hung:
        process.kill()
    assert not hung, "a rank hangs"
    return [process.exitcode for process in processes]


def on_ranks(size, work, /, *arguments, **options):
    return finish(start(size, work, *arguments, **options))


def _rank(rank, size, port, homes, work, arguments, options):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place["LOCAL_WORLD_SIZE"] = size
    os.environ.update({name: str(value) for name, value in place.items()}, CUDA_VISIBLE_DEVICES="", **homes)
    multiprocessing.set_start_method("fork", force=True)  # As under torchrun, for the decoding workers.
    private_pass.SAVE_SECONDS = 0
    work(*arguments, **options)
    leave()


def save_sums(out, *arguments, **options):
    sums = exact_sums(*arguments, **options)
    Ranks.join().main(lambda: write_tensors(out, sums))


def command(*words, rank_1_adds=()):
    sys.exit(main([str(word) for word in (*words, *(rank_1_adds if os.environ["RANK"] == "1" else ()))]))


def fits(release, outputs):
    for out, options in outputs.items():
        vpntk_dist.fit(release, out, **options)


def killed(rank, place, call, work, *arguments, **options):
    """Run `work`, but kill one rank when it makes its `call`-th call of the function at `place`."""
    owner, _, name = place.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original, calls = getattr(owner, name), []

    def fatal(*given, **named):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*given, **named)

    if int(os.environ["RANK"]) == rank:
        setattr(owner, name, fatal)
    work(*arguments, **options)
