PYTHON ?= python3
# Set it to PyTorch's CPU index to spare several GB of CUDA on Linux.
TORCH_INDEX ?=
BIN := $(CURDIR)/.venv/bin
# The stages run as `python -m ...`, so the environment must come first.
RUN := PATH="$(BIN):$$PATH"
LOWEST_TESTS := tests/artifacts/test_streams.py tests/curate/test_stage.py tests/readers/test_rows.py \
	tests/pipeline/test_pretrained.py tests/pipeline/test_settings.py tests/hub/test_fetch.py tests/chat/test_loaders.py

.PHONY: repro test quick test-lowest lint bench

repro: .venv/.installed
	$(RUN) python -m corpusmill build

test: lint .venv-s3/.installed
	$(RUN) pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The tests that tests/conftest.py does not mark as slow.
quick: .venv/.installed-dev
	$(RUN) pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist worksteal

# The lowest version of each library that pyproject.toml allows must pass these. Use Python 3.11.
test-lowest: .venv-lowest/.installed
	PATH="$(CURDIR)/.venv-lowest/bin:$$PATH" pytest $(LOWEST_TESTS)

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

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -oE '"[[:alnum:]._-]+>=[[:alnum:].]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $$(grep ^torch== requirements.txt)
	$(@D)/bin/pip install --quiet --constraint $(@D)/lowest.txt accelerate hypothesis pytest trl \
		--editable ".[chat,hub,crawl,language,pdf,wiki,sentencepiece,careful]"
	touch $@

# The S3 server of the tests needs a botocore that dvc-s3 refuses.
.venv-s3/.installed: tests/requirements-s3.txt
.venv-peers/.installed: benchmarks/peers/requirements.txt
.venv-s3/.installed .venv-peers/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $^
	touch $@
