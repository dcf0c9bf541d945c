#!/usr/bin/env bash
# Takes a bare checkout on an offline GPU machine through tests, tuning and benchmarks. README.md here has more.
set -uo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: tools/gpu.sh [--rehearse] FOLDER STAGE [ARGUMENT...]

The plan, most valuable work first:
  part1      every kernel once against its reference, then the benchmark beside torch.compile
  part2      tuning, then the tuned benchmark
  part3      whole models, the test suite, the rest of the benchmark, the sanitizer
  all        the three in turn
  keep       adds FOLDER's results and tuned table to this checkout, where later commands go on from them

Single stages:
  check      every kernel once                     arguments go to pytest
  tests      the test suite                        arguments go to pytest
  sanitize   each algorithm in compute-sanitizer   arguments go to pytest
  tune       tuning, into FOLDER/tuned.json        arguments go to tritonops-tune run
  bench      benchmarks, into FOLDER/results.json  arguments go to tritonops-bench
  retime     the same, for tritonops alone         arguments go to tritonops-bench
  models     whole models, into FOLDER/models.json arguments go to tritonops-bench models

A part or a single stage ends after LIMIT seconds (default 480), and loses nothing finished if it is cut off.
PYTHON names the interpreter. --rehearse needs no GPU: it runs a little of each stage, and times nothing.
TEXT
  exit 2
}

# Each step is the percentage of LIMIT by which it must end, a stage, and arguments. Time left over goes to the next.
part1=("25 check" "100 bench --no-sweeps --rivals eager,compile" "100 bench --no-sweeps")
part2=("80 tune" "100 retime")
part3=("35 models" "65 tests" "90 bench" "100 sanitize")

rehearse=
[[ ${1-} == --rehearse ]] && rehearse=1 && shift
(($# >= 2)) || usage
[[ $2 =~ ^(check|tests|sanitize|tune|bench|retime|models)$ || ($# == 2 && $2 =~ ^(part[123]|all|keep)$) ]] || usage
limit=${LIMIT:-480} what=$2
[[ $limit =~ ^[1-9][0-9]+$ ]] || usage
[[ $what == keep ]] || mkdir -p -- "$1" && out=$(realpath -e -- "$1") || exit 2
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
import pathlib, runpy, sys, tomllib
project, folder = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"], pathlib.Path(sys.argv[2])
groups = project["entry-points"] | {"console_scripts": project["scripts"]}
lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
(folder / "entry_points.txt").write_text("\n".join(lines))
version = runpy.run_path(str(folder.with_name("tritonops") / "_core/release.py"))["VERSION"]
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tritonops\nVersion: {version}\n")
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

if [[ $what == keep ]]; then
  "$python" "$root/tools/keep.py" "$out" "$root"
  exit
elif [[ $rehearse ]]; then
  export CUDA_VISIBLE_DEVICES=
elif ! command -v nvidia-smi rocm-smi >/dev/null && ! "$python" -c 'import torch; torch.cuda.init()' 2>/dev/null; then
  echo "tools/gpu.sh: this machine has no GPU driver. Use --rehearse to try the stages without one." >&2
  exit 2
fi

shopt -s nullglob

# Interrupts first, on which every command here saves what it has and ends its own processes.
limited() { timeout --foreground --signal=INT --kill-after=15 "$((end > SECONDS ? end - SECONDS : 1))" "$@"; }
# For a command that is told when to start no more: it needs time to start, to finish what it has, and to report.
budget() { echo $((end - SECONDS > 60 ? end - SECONDS - 30 : (end - SECONDS) / 2 + 1)); }
tune() { "$python" -m tritonops.autotune "$@"; }
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider -p leave_dead_context --max-worker-restart=50)

use_earlier_tuning() {
  [[ ! -e $out/tuned.json || $out/tuned.json -ot $work/imported ]] || tune import "$out/tuned.json" || return
  touch "$work/imported"
}

stage_check() {
  [[ $rehearse ]] && set -- -n 0 -k narrow_rows "$@"
  cd "$root" && limited "${pytest[@]}" -n "$cores" tests/ops/test_values.py::test_{kernels,each_algorithm} "$@"
}

stage_tests() {
  [[ $rehearse ]] && set -- -n 1 -k 'test_values and rms_norm' "$@"
  cd "$root" && limited "${pytest[@]}" -n "$cores" "$@"
}

stage_sanitize() {
  # Without the caching allocator, an access past one tensor does not land unnoticed in the next.
  local sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes all)
  if [[ $rehearse ]]; then
    sanitizer=()
    set -- -n 0 -k narrow_rows "$@"
  elif ! command -v compute-sanitizer >/dev/null; then
    echo "skipped: compute-sanitizer is not installed"
    return
  elif ! limited "${sanitizer[@]}" "$python" -c 'import torch; torch.ones(1).cuda().sum().item()' &>"$work/probe"; then
    echo "skipped: compute-sanitizer cannot run even PyTorch's own kernels on this device:"
    head -n 5 "$work/probe"
    return
  fi
  # Not `limited`: the sanitizer does not end its children, so the whole group is interrupted.
  cd "$root" && timeout --signal=INT --kill-after=15 "$((end > SECONDS ? end - SECONDS : 1))" \
    "${sanitizer[@]}" "${pytest[@]}" --tb=line -n "$cores" tests/ops/test_values.py::test_each_algorithm "$@"
}

stage_tune() {
  if [[ $rehearse ]]; then
    limited "$python" -m tritonops.autotune run --dry-run --filter '^rms_llama_decode_b1$' "$@" && tune show
    return
  fi
  # The tuner leaves out what its cache has. So it goes on from the checkout's tables, once they are there.
  mkdir -p "$TRITONOPS_CACHE_DIR" || return
  for table in "$root"/tritonops/_configs/tables/*.json; do
    local cached=$TRITONOPS_CACHE_DIR/$(basename "$table" .json).tuning.json
    [[ -e $cached ]] || cp "$table" "$cached" || return
  done
  use_earlier_tuning || return
  limited "$python" -m tritonops.autotune run --budget "$(budget)" --export "$out/tuned.json" --log "$out/tune.jsonl" "$@"
  local status=$?
  touch "$work/imported"
  return $status
}

stage_bench() {
  [[ $rehearse ]] && set -- --filter '^(ln_bert_postnorm|gn_sd15_cpg10)$' "$@"
  use_earlier_tuning || return
  limited "$python" -m tritonops.bench --resume "$root"/bench/results/*/results.json \
    --out "$out" --warm --budget "$(budget)" "$@"
  local status=$?
  # The folder stays at seven files, since some hosts hand back only a few.
  [[ -e $out/errors.log ]] && cat "$out/errors.log" >>"$out/log.txt" && rm "$out/errors.log"
  return $status
}

stage_retime() { stage_bench --rivals none --no-sweeps "$@"; }

stage_models() {
  [[ $rehearse ]] && set -- --model vae_decoder "$@"
  use_earlier_tuning && limited "$python" -m tritonops.bench models --out "$out" --budget "$(budget)" "$@"
}

say() { echo "== $*" | tee -a "$out/log.txt"; }

# Takes the percentage of LIMIT after `start` by which the stage must end.
step() {
  local began=$SECONDS end=$((start + limit * $1 / 100)) stage=$2
  shift 2
  if ((end - began < limit / 16)); then
    say "$stage $* is left for a later command: time is up"
    return
  fi
  say "$stage $*"
  "stage_$stage" "$@" 2>&1 | tee --ignore-interrupts -a "$out/log.txt"
  local status=$?
  say "$stage $( ((status == 124)) && echo "was cut off" || echo "ended with status $status") after $((SECONDS - began)) s"
  ((status == 0)) || failed=1
}

failed=0 start=0
trap 'exit 130' INT
[[ $what == all ]] && what="part1 part2 part3"
for part in $what; do
  if [[ $part == part* ]]; then
    declare -n steps=$part
    for words in "${steps[@]}"; do
      step $words # split on purpose
    done
  else
    step 100 "$part" "$@"
  fi
  start=$SECONDS
done
exit $failed
