"""Coverage-guided fuzzing of every parser in the project. A finding is an exception that its parser does not document.

atheris is not a dependency of the project, so install it separately:

    pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris python -m benchmarks.fuzz [TARGET...] --seconds 600 --out fuzz-results

`--out` gets each target's log, its corpus, from which a later run continues, and the input and traceback of each
finding. One line for each finished target is appended to its summary.txt. The exit code is 1 if there are findings.
"""

import argparse
import hashlib
import logging
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import atheris

# Pillow's plugins and tomllib are instrumented too, since they decide which inputs reach the project's code.
with atheris.instrument_imports(include=["sigmaserve", "sigmaserve_models", "PIL", "tomllib", "python_multipart"]):
    from benchmarks.fuzz_targets import TARGETS, TOKENS

_INPUT_TIMEOUT_SECONDS = 120
_MAX_RSS_MB = 3072


def fuzz_target(name: str, seconds: int, directory: Path) -> None:
    """Fuzz in this process, which libFuzzer ends. Only the first finding at each source line is saved."""
    target, corpus, dictionary = TARGETS[name], directory / "corpus", directory / "dictionary.txt"
    corpus.mkdir(exist_ok=True)
    for seed in target.build_seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    dictionary.write_text("".join('"{}"\n'.format("".join(f"\\x{byte:02x}" for byte in token)) for token in TOKENS))
    logging.disable()
    warnings.simplefilter("ignore")

    def run_input(data: bytes) -> None:
        try:
            target.run(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            path = directory / f"crash-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not path.exists():
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")

    options = {
        "max_total_time": seconds,
        "timeout": _INPUT_TIMEOUT_SECONDS,
        "rss_limit_mb": _MAX_RSS_MB,
        "max_len": 8192,
        "len_control": 0,  # Allow that length from the start.
        "dict": dictionary,
        "artifact_prefix": f"{directory}/crash-",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{key}={value}" for key, value in options.items())], run_input)
    atheris.Fuzz()


def run_target(name: str, seconds: int, output_directory: Path) -> bool:
    """Fuzz in a child process, report the result, and return whether it found nothing."""
    directory = output_directory / name
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob("crash-*"):  # Earlier findings become inputs, so an unfixed one is found again.
        path.unlink() if path.suffix == ".txt" else path.replace(directory / "corpus" / path.name)
    command = [sys.executable, "-m", "benchmarks.fuzz", name, f"--seconds={seconds}", f"--out={output_directory}"]
    start_time, start_cpu_seconds = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    # libFuzzer ends the child without Python's cleanup, so this process removes the child's temporary files.
    with (directory / "log.txt").open("wb") as log, tempfile.TemporaryDirectory() as scratch_directory:
        env = os.environ | {"TMPDIR": scratch_directory}
        exit_code = subprocess.run([*command, "--in-process"], stdout=log, stderr=log, env=env, check=False).returncode
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
    match = re.search(rb"number_of_executed_units: (\d+)", (directory / "log.txt").read_bytes())
    finding_count = sum(path.suffix != ".txt" for path in directory.glob("crash-*"))
    line = (
        f"{name}: {time.monotonic() - start_time:.0f} s ({cpu_seconds:.0f} s of CPU time), "
        f"{int(match[1]) if match else 0:,} executions, {finding_count} findings, exit code {exit_code}"
    )
    print(line, flush=True)
    with (output_directory / "summary.txt").open("a") as summary:
        print(line, file=summary)
    return not (finding_count or exit_code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Default: all of {', '.join(TARGETS)}.")
    parser.add_argument("--seconds", type=int, default=600, help="For each target.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.targets or list(TARGETS)
    if unknown := set(names) - TARGETS.keys():
        parser.error(f"TARGET={min(unknown)} is not one of {', '.join(TARGETS)}")
    if arguments.in_process:
        fuzz_target(names[0], arguments.seconds, arguments.out / names[0])
    results = [run_target(name, arguments.seconds, arguments.out) for name in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
