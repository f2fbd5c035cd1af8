"""What needs a process of its own: Ctrl-C and fork() during a long call, and the order of imports."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

# The limit only turns a hang into a failure.
SECONDS = 120

PRELUDE = """
import os, pathlib, signal, threading, time
import kachel, numpy

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

def await_compiler():
    while not pathlib.Path(os.environ["MARK"]).exists():
        time.sleep(0.01)

def softmax():
    return kachel.softmax(numpy.zeros((1, 8), numpy.float32))
"""


def run(script, environment=None):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.run(
        command, env=os.environ | (environment or {}), timeout=SECONDS, capture_output=True, text=True
    )


@pytest.fixture
def stuck_compiler(tmp_path):
    """An environment in which each compile leaves a mark, and then waits for as long as that is there."""
    compiler = tmp_path / "compiler"
    compiler.write_text("""#!/bin/sh
        if [ "$1" != --version ] && [ -n "$MARK" ]; then
          touch "$MARK"
          while [ -e "$MARK" ]; do sleep 0.1; done
        fi
        exec c++ "$@"
        """)
    compiler.chmod(0o700)
    (tmp_path / "scratch").mkdir()
    names = {"KACHEL_CXX": "compiler", "KACHEL_CACHE_DIR": "cache", "TMPDIR": "scratch", "MARK": "mark"}
    yield {variable: str(tmp_path / name) for variable, name in names.items()}
    (tmp_path / "mark").unlink(missing_ok=True)


@pytest.mark.parametrize("call", ["softmax()", "kachel.warm_up(weight, 'fp16')"])
def test_ctrl_c_ends_a_compile_and_leaves_no_files(stuck_compiler, call):
    ended = run(
        f"""
        mark = os.environ.pop("MARK")
        weight = kachel.pack(numpy.ones((8, 32), numpy.float16), "fp16") if "weight" in {call!r} else None
        os.environ["MARK"] = mark
        threading.Thread(target=lambda: (await_compiler(), os.kill(os.getpid(), signal.SIGINT))).start()
        {call}
        """,
        stuck_compiler,
    )
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert "KeyboardInterrupt" in ended.stderr
    assert not os.listdir(stuck_compiler["TMPDIR"])  # noqa: PTH208


def test_a_handler_can_call_kachel_and_end_a_simulation():
    ended = run("""
        rows, out = numpy.zeros((2, 1 << 24, 8), numpy.float32)
        kachel.softmax(rows[:1 << 10]), softmax()
        calls = []

        def handler(*_):
            calls.append(softmax()[0, 0])
            if len(calls) == 2:
                raise TimeoutError
            signal.setitimer(signal.ITIMER_REAL, 0.2)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            kachel.softmax(rows, out=out)
        except TimeoutError:
            print(*calls, softmax()[0, 0], *sorted(out[[0, -1], 0], reverse=True))
        """)
    assert ended.stdout.split() == ["0.125"] * 4 + ["0.0"], ended.stderr


def test_a_child_forked_during_a_compile_compiles_for_itself(stuck_compiler):
    ended = run(
        """
        threading.Thread(target=softmax).start()
        await_compiler()
        mark = os.environ.pop("MARK")
        if not (child := os.fork()):
            signal.alarm(100)
            os._exit(0 if softmax()[0, 0] == 0.125 else 1)
        print(os.waitpid(child, 0)[1])
        os.remove(mark)
        """,
        stuck_compiler,
    )
    assert (ended.returncode, ended.stdout) == (0, "0\n"), ended.stderr


def test_a_compiled_layer_has_a_gradient_although_its_operator_was_traced_before_nn_was_imported():
    pytest.importorskip("torch")
    done = run("""
        import torch
        w, x = kachel.pack(torch.ones(8, 64).bfloat16(), "bf16"), torch.ones(2, 64).bfloat16()
        torch.compile(lambda x: kachel.linear(x, w), backend="aot_eager")(x)
        torch.compile(kachel.nn.Linear(w), backend="aot_eager")(x.requires_grad_()).sum().backward()
        print(x.grad.unique().tolist())
    """)
    assert done.stdout == "[8.0]\n", done.stderr
