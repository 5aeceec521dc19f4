"""Times Surefoot against other libraries, and prints the first table of docs/performance.md.

    make bench [BENCH="NAME... --avx2"]

The command fails if Surefoot and a baseline differ in quality.
"""

import argparse
import os
import subprocess
import sys

from benchmarks.timing import TABLE_HEADER

CPU_BENCHMARKS = [
    "training",
    "convergence",
    "noise",
    "uncertainty",
    "clustering",
    "members",
    "prediction",
    "startup",
    "sweeps",
    "callbacks",
    "serving",
    "laplace_ood",
]
SCRIPT = "from benchmarks import timing, {name}; timing.print_comparisons({name}.run_comparisons())"
# For torch's kernels, oneDNN, MKL, and faiss with its OpenBLAS.
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "FAISS_OPT_LEVEL": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"gpu, or by default: {' '.join(CPU_BENCHMARKS)}")
    parser.add_argument("--avx2", action="store_true", help="restrict the CPU kernels to AVX2")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2_ENVIRONMENT)

    print(TABLE_HEADER, flush=True)
    failed_names = []
    for name in options.names or CPU_BENCHMARKS:
        # A process per benchmark, so that a baseline's thread pool cannot slow the next one.
        exit_status = subprocess.call([sys.executable, "-c", SCRIPT.format(name=name)])
        if exit_status:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
