"""`parallel-device run`."""

import argparse
import os
import secrets
from collections.abc import Sequence

from collectives.backend import settings
from launch import mpiexec, rank
from launch.cli import UsageError, positive
from launch.output import run_job


def job_parser(name: str, description: str, processes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"parallel-device {name}",
        "%(prog)s [options] [launcher flags] (script.py | -m module) [arguments]",
        description,
        "Other flags before the script go to mpiexec. If the script's name doesn't end in .py, "
        "put -- before it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "-np", dest="processes", type=positive, default=processes, help="default: %(default)s"
    )
    parser.add_argument(
        "--distribute",
        action="store_true",
        help="distribute the large arrays of a plain NumPy script",
    )
    return parser


def split_arguments(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Our options, the launcher's flags, and the program with its own arguments untouched."""
    known = {flag: a.nargs != 0 for a in parser._actions for flag in a.option_strings}
    ours: list[str] = []
    flags: list[str] = []
    rest = list(arguments)
    while rest and rest[0] != "-m":
        word = rest[0]
        if word == "--" or (not word.startswith("-") and (word.endswith(".py") or not flags)):
            del rest[: word == "--"]
            break
        attached = word.partition("=")[0] in known or (word[:2] == "-n" and word[2:].isdecimal())
        count = 2 if known.get(word) else 1
        (ours if attached else flags).extend(rest[:count])
        del rest[:count]
    options = parser.parse_args(ours)
    if rest in ([], ["-m"]):
        parser.error("give a script, or -m and a module")
    if rest[0] != "-m" and not os.path.exists(rest[0]):
        raise UsageError(f"There is no script {rest[0]}.")
    return options, flags, rest


def job_command(
    processes: int, flags: Sequence[str], program: list[str], tag: bool = False
) -> tuple[list[str], dict[str, str]]:
    if processes == 1 and not flags:
        return program, dict(os.environ)
    return mpiexec.command(processes, program, flags, tag)


def share_hash_seed() -> None:
    """Or a loop over a set of names would take them in another order on each rank."""
    if not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        os.environ["PYTHONHASHSEED"] = str(secrets.randbelow((1 << 32) - 1) + 1)


def main(arguments: Sequence[str]) -> int:
    parser = job_parser("run", "Start a script on several processes.", 1)
    parser.add_argument("--components", help="in each process: a count, or names like cuda:0,cpu")
    parser.add_argument("--prefix", action="store_true", help="start each line with its [rank]")
    options, flags, program = split_arguments(parser, arguments)
    if options.components is not None:
        os.environ["PARALLEL_DEVICE_COMPONENTS"] = options.components
        try:
            settings.components()
        except ValueError as error:
            raise UsageError(
                str(error).replace("PARALLEL_DEVICE_COMPONENTS", "--components")
            ) from None

    if options.distribute:
        share_hash_seed()

    def command(folder: str) -> tuple[list[str], dict[str, str]]:
        own = [*mpiexec.python("launch.rank"), folder, rank.encode(program, options.distribute)]
        return job_command(options.processes, flags, own, options.prefix)

    pipes_input = options.distribute and options.processes > 1 and mpiexec.is_one_host(flags)
    return run_job(command, options.processes, options.prefix, pipes_input)
