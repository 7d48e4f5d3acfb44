PYTHON ?= python3
# Set it to PyTorch's CPU index to spare several GB of CUDA on Linux.
TORCH_INDEX ?=
BIN := $(CURDIR)/.venv/bin
# The stages run as `python -m ...`, so the environment must come first.
RUN := PATH="$(BIN):$$PATH"

.PHONY: repro test lint bench

repro: .venv/.installed
	$(RUN) python -m corpusmill sync
	$(RUN) dvc repro

test: lint .venv-s3/.installed
	$(RUN) pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

# make bench DATA=my/text CHATS=my/chats ARGS="--only corpus --scale 0.1"
bench: .venv/.installed-dev .venv-peers/.installed
	$(RUN) dvc repro --quiet demo pretrained
	$(RUN) python -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(CHATS),--chats "$(CHATS)") $(ARGS)

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),.venv/bin/pip install --quiet --index-url $(TORCH_INDEX) --constraint requirements.txt torch)
	.venv/bin/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	.venv/bin/pip install --quiet --requirement requirements-dev.txt
	touch $@

# The S3 server of the tests needs a botocore that dvc-s3 refuses.
.venv-s3/.installed: tests/requirements-s3.txt
.venv-peers/.installed: benchmarks/peers/requirements.txt
.venv-s3/.installed .venv-peers/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $^
	touch $@
