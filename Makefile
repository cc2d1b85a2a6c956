# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -c .venv/torch.txt
export UV_COMPILE_BYTECODE ?= 1
export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo colab test slow lab lint guides reference bench cuda browser wheel simulator docs readme

demo: .venv/dev.stamp
	@$(BIN)/python .ci/demo.py

# The quickstart on the shell that Colab and Kaggle pin.
colab: .venv/dev.stamp
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv/colab ipython==7.34.0 ipykernel==6.17.1
	@$(BIN)/python .ci/demo.py .venv/colab

# The long tests, which mostly start processes, servers or kernels. A module of the same name runs with them.
SLOW := ^(clusters|combinations|differential|display|distributed|explain|files|fine_tunes|formats|gpu|gpu_at_random|jobs_apart|launching|mirror|more_formats|outside|own_datasets|restarts|s3|shards_as_stored|shards_order|shards_remote|signals|split_processes|trackers|worker_failures)[.]

test: .venv/test.stamp
	@$(BIN)/python .ci/count_tests.py --skip_file_re '^[_.]|$(SLOW)'

slow: .venv/test.stamp
	@$(BIN)/python .ci/count_tests.py --file_re '$(SLOW)'

lab: .venv/dev.stamp
	$(BIN)/jupyter lab $$([ "$$(id -u)" = 0 ] && echo --allow-root) nbs/guides/quickstart.ipynb

lint: .venv/test.stamp
	$(BIN)/ruff check nbs .ci setup.py
	$(BIN)/ruff format --check --quiet nbs .ci setup.py
	$(BIN)/ruff check --isolated --select F821 trainlib
	$(BIN)/mypy

# Runs every guide whole, slow cells included, and stores the outputs.
guides: .venv/test.stamp .venv/examples.stamp
	for guide in nbs/guides/*.ipynb; do $(BIN)/jupyter execute --inplace $$guide || exit 1; done
	$(BIN)/nbdev_clean

# Renders the docstrings into the reference page.
reference: .venv/dev.stamp
	$(BIN)/python nbs/tests/reference.py

# About two hours in all. Pick some with BENCHMARKS=step. Six need Debian's dataset-fashion-mnist.
BENCHMARKS ?= fine_tune lora step calls footprint memory disk steering snapshot kills remote_kills scaling shards packing contrastive fashion gradient_health forecast spikes muon rates jobs
bench: .venv/bench.stamp .venv/test.stamp
	cd nbs/benchmarks && for name in $(BENCHMARKS); do $(BIN)/python $$name.py || exit 1; done

cuda: .venv/test.stamp .venv/bench.stamp
	$(BIN)/pytest nbs/tests/gpu
	$(BIN)/python -m trainlib.bench.cuda
	cd nbs/benchmarks && $(BIN)/python memory.py cuda && $(BIN)/python fine_tune.py cuda

# Needs chromium on the PATH.
browser: .venv/test.stamp
	$(BIN)/python nbs/tests/browser.py

wheel: .venv/test.stamp
	bash .ci/install_check wheel

# The tests compile the simulated GPU when they need it. This does it ahead.
simulator: .venv/test.stamp
	cd nbs/tests/gpu && $(BIN)/python -c 'import simulated_cuda as s; s.obstacle() or s.built()'

# Without quarto, nbdev would start an installer of its own.
docs readme: .venv/dev.stamp
	@command -v quarto >/dev/null || { echo "This needs quarto on the PATH: https://quarto.org"; exit 1; }
	$(BIN)/nbdev_$@
	sed -i.old -E 's#\(guides/([a-z_]+)\.(html|ipynb)#(nbs/guides/\1.ipynb#g; s#"plot.png"#"nbs/plot.png"#' README.md && rm README.md.old

# pip takes torch, so that pip's configuration picks the build. uv installs the rest several times faster,
# and torch.txt holds it to that very build.
.venv/dev.stamp: settings.ini constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --no-deps -c constraints.txt torch==2.13.0 uv
	$(BIN)/python -m pip list --format=freeze | grep '^torch==' >.venv/torch.txt
	$(INSTALL) -e ".[dev]"
	touch $@

.venv/%.stamp: .venv/dev.stamp
	$(INSTALL) -e ".[$*]"
	$(if $(NO_DEPS_$*),$(INSTALL) --no-deps $(NO_DEPS_$*))
	touch $@

# fastai asks for torchvision and spaCy, which its training loop does not need. LitData asks for torchvision too.
NO_DEPS_bench := fastai==2.8.7 fasttransform==0.0.2 fastdownload==0.0.7 litdata==0.2.76
.PRECIOUS: .venv/%.stamp
