#!/usr/bin/env bash
# Takes a bare checkout on an offline GPU machine through tests, tuning and benchmarks. docs/benchmarks.md has more.
set -uo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: bench/gpu.sh [--rehearse] FOLDER STAGE [ARGUMENT...]

  tests      the test suite on the GPU            arguments go to pytest
  sanitize   a short compute-sanitizer pass       arguments go to pytest
  tune       tuning, into FOLDER/tuned.json       arguments go to tritonops-tune run
  bench      benchmarks, into FOLDER/results.json arguments go to tritonops-bench
  models     whole models                         arguments go to tritonops-bench models
  all        each of these in turn

Each stage ends within LIMIT seconds (default 510), and adds to what FOLDER holds. PYTHON names the interpreter.
--rehearse needs no GPU: it runs a small part of each stage, and times nothing.
TEXT
  exit 2
}

rehearse=
[[ ${1-} == --rehearse ]] && rehearse=1 && shift
(($# >= 2)) || usage
stages=("$2")
[[ $2 == all ]] && (($# == 2)) && stages=(tests sanitize tune bench models)
[[ ${stages[0]} =~ ^(tests|sanitize|tune|bench|models)$ ]] || usage
limit=${LIMIT:-510}
[[ $limit =~ ^[1-9][0-9]+$ ]] || usage
mkdir -p -- "$1" && out=$(realpath -- "$1") || exit 2
shift 2

python=${PYTHON:-python3}
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT

# An installation by copying, because pip would need a recent setuptools, and there is nowhere to fetch one from.
site=$work/site
mkdir -p "$site/tritonops-0.dist-info"
cp -r "$root/tritonops" "$site/" && cp -r "$root/bench" "$root/autotune" "$site/tritonops/" || exit 2
"$python" - "$root/pyproject.toml" "$site/tritonops-0.dist-info" <<'PYTHON' || exit 2
import pathlib, sys, tomllib
project, folder = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"], pathlib.Path(sys.argv[2])
groups = project["entry-points"] | {"console_scripts": project["scripts"]}
lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
(folder / "entry_points.txt").write_text("\n".join(lines))
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tritonops\nVersion: {project['version']}\n")
PYTHON

# After an illegal access every later test of that process would fail too. Once it is dead, xdist starts another.
cat >"$site/leave_dead_context.py" <<'PYTHON'
import os, torch

def pytest_runtest_teardown():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)
PYTHON

export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export TRITONOPS_CACHE_DIR=${TRITONOPS_CACHE_DIR:-$work/tuning}
if [[ -z ${TRITONOPS_COMMIT-} && -e $root/.git ]]; then
  TRITONOPS_COMMIT=$(git -C "$root" describe --always --dirty --abbrev=12 --exclude='*') && export TRITONOPS_COMMIT
fi
cores=$("$python" -c 'import os; print(min(16, len(os.sched_getaffinity(0))))')
budget=$((limit * 85 / 100)) # the rest is for the case in hand, and for the report

if [[ $rehearse ]]; then
  export CUDA_VISIBLE_DEVICES=
elif ! command -v nvidia-smi rocm-smi >/dev/null; then
  echo "bench/gpu.sh: this machine has no GPU driver. Use --rehearse to try the stages without one." >&2
  exit 2
fi

# Interrupts first, on which every command here saves what it has.
limited() { timeout --signal=INT --kill-after=15 "$limit" "$@"; }
tune() { "$python" -m tritonops.autotune "$@"; }
use_earlier_tuning() { [[ ! -e $out/tuned.json ]] || tune import "$out/tuned.json"; }

stage_tests() {
  [[ $rehearse ]] && set -- -n 1 -k 'test_values and rms_norm' "$@"
  cd "$root" && limited "$python" -m pytest -q --tb=short -p no:cacheprovider -p leave_dead_context \
    -n "$cores" --max-worker-restart=50 "$@"
}

stage_sanitize() {
  # Without the caching allocator, an access past one tensor does not land unnoticed in the next.
  local sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes all)
  if [[ $rehearse ]]; then
    sanitizer=()
    set -- -n 1 -k narrow_rows "$@"
  elif ! command -v compute-sanitizer >/dev/null; then
    echo "skipped: compute-sanitizer is not installed"
    return
  fi
  cd "$root" && limited "${sanitizer[@]}" "$python" -m pytest -q --tb=line -p no:cacheprovider -p leave_dead_context \
    -n "$cores" tests/ops/test_values.py::test_each_algorithm "$@"
}

stage_tune() {
  if [[ $rehearse ]]; then
    limited "$python" -m tritonops.autotune run --dry-run --filter '^rms_llama_decode_b1$' "$@" && tune show
    return
  fi
  use_earlier_tuning || return
  limited "$python" -m tritonops.autotune run --budget "$budget" "$@"
  local status=$?
  tune export "$out/tuned.json" && return $status
}

stage_bench() {
  [[ $rehearse ]] && set -- --filter '^(ln_bert_postnorm|gn_sd15_cpg10)$' "$@"
  use_earlier_tuning || return
  if [[ -e $out/results.json ]]; then
    [[ -e $out/earlier.json ]] && { merge || return; }
    mv "$out/results.json" "$out/earlier.json"
  fi
  limited "$python" -m tritonops.bench --out "$out" --budget "$budget" "$@"
  local status=$?
  if [[ -e $out/earlier.json && -e $out/results.json ]]; then
    merge || return
  fi
  return $status
}

merge() { "$python" -m tritonops.bench report "$out/earlier.json" "$out/results.json" --out "$out" && rm "$out/earlier.json"; }

stage_models() {
  [[ $rehearse ]] && set -- --model resnet50 "$@"
  use_earlier_tuning && limited "$python" -m tritonops.bench models --out "$out" "$@"
}

failed=0
for stage in "${stages[@]}"; do
  SECONDS=0
  echo "== $stage $*" | tee -a "$out/log.txt"
  "stage_$stage" "$@" 2>&1 | tee -a "$out/log.txt"
  status=$?
  echo "== $stage ended with status $status after $SECONDS s" | tee -a "$out/log.txt"
  ((status == 0)) || failed=1
done
exit $failed
