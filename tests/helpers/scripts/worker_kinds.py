"""Starts children by the method in its argument, as a run process would, with no torch."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time


def serve(pipe):
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    program.wait()
    while True:
        pipe.send(pipe.recv() + 1)


if __name__ == "__main__":
    from cgtop.tui.process.supervisor import Supervisor
    from cgtop.tui.signals import SIGNALS

    Supervisor().take_signals()
    context = multiprocessing.get_context(sys.argv[1])
    ours, theirs = context.Pipe()
    child = context.Process(target=serve, args=[theirs])
    child.start()
    theirs.close()
    for number in SIGNALS * 2:  # the first come while it starts
        subprocess.run(f"kill -{number:d} -{os.getpid()}", shell=True, start_new_session=True)
        ours.send(number)
        assert ours.recv() == number + 1
    child.terminate()
    child.join()
    print(child.exitcode, flush=True)
    context.Process(target=time.sleep, args=[600]).start()
    os.kill(os.getpid(), signal.SIGKILL)
