"""Runs a script as `python` does, in an interpreter whose `__main__` is still empty."""

import os
import sys
from importlib.machinery import SourceFileLoader

from ...system._python import run_module_as_main
from .target import Script, interpreter_flags


def run_as_main(script: Script) -> None:
    sys.orig_argv[:] = [sys.executable, *interpreter_flags(), *script.words]
    sys.argv[:] = ["-m" if script.is_module else script.source, *script.arguments]
    if not sys.flags.safe_path:
        folder = os.getcwd() if script.is_module else os.path.dirname(os.path.realpath(script.source))
        sys.path.insert(0, folder)
    if script.is_module:
        run_module_as_main(script.source)
        return
    path = script.source if os.path.isabs(script.source) else os.path.join(os.getcwd(), script.source)
    with open(path, "rb") as file:
        source = file.read()
    names = vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), names)
