# Each target does its own set-up. ARGS goes to the program it runs: make bench ARGS="--rows range"
PYTHON ?= python3
ARGS ?=
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check

# .venv is an editable, uncompiled install. What gets measured is a real one, compiled as users get it.
RELEASE = build/venv
PACKAGING = pyproject.toml $(wildcard setup.py MANIFEST.in)
SOURCES = $(shell find proxy/h2scope rules -type f -not -name '*.pyc')

.PHONY: demo test cases quick expected docs lint check-install bench soak explore-clients fuzz peers bytecode clean

demo: .venv/.package
	.venv/bin/h2scope demo $(ARGS)

test: bytecode peers
	.venv/bin/pytest --numprocesses=auto --dist=worksteal -rsfE -m 'not long' $(ARGS)

cases: bytecode peers
	.venv/bin/pytest --numprocesses=auto --dist=worksteal -rsfE tests/cases $(ARGS)
	@# Status 5: ARGS chose none of these tests.
	.venv/bin/pytest --numprocesses=auto --dist=worksteal -rsfE -m long $(ARGS) || [ $$? = 5 ]
	TEST_ETCD=3.5 .venv/bin/pytest --numprocesses=auto --dist=worksteal -rsfE -m etcd tests/*/ $(ARGS) || [ $$? = 5 ]

quick: bytecode
	NO_PEERS=1 MODEL_SEEDS=30 .venv/bin/pytest --numprocesses=auto --dist=worksteal --quiet $(ARGS)

docs: .venv/.package
	.venv/bin/python scripts/reference.py
	for subject in events config rules; do .venv/bin/h2scope schema $$subject > docs/schemas/$$subject.json; done

expected: .venv/.dev
	rm -rf tests/expected
	RECORD_EXPECTED=1 .venv/bin/pytest --quiet -m scene

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

check-install: peers
	PYTHON=$(PYTHON) scripts/check-install

bench: $(RELEASE)/.package peers
	$(RELEASE)/bin/python -m bench $(ARGS)

soak: $(RELEASE)/.package peers
	GRPC_VERBOSITY=ERROR $(RELEASE)/bin/python -m tests.soak $(ARGS)

explore-clients: .venv/.dev peers
	.venv/bin/python -m tests.explore.measure $(ARGS)

fuzz: .venv/.fuzz
	.venv/bin/python tests/fuzz/run.py $(ARGS)

peers:
	@scripts/install-peers

# Tests start the source hundreds of times. With PYTHONDONTWRITEBYTECODE set, each start would compile it again.
bytecode: .venv/.dev
	@.venv/bin/python -m compileall -q -x node_modules proxy bench tests/support tests/clients

clean:
	rm -rf .venv .peers build tests/clients/node_modules

.venv/pyvenv.cfg $(RELEASE)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "h2scope needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(@D)

.venv/.package: $(PACKAGING) | .venv/pyvenv.cfg
	.venv/bin/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/.dev: $(PACKAGING) | .venv/pyvenv.cfg
	.venv/bin/python $(PIP_INSTALL) --editable '.[dev]'
	@touch .venv/.package $@

.venv/.fuzz: | .venv/.dev
	.venv/bin/python $(PIP_INSTALL) atheris
	@touch $@

# Built from a fresh copy, because setuptools would ship the leftovers of earlier builds.
$(RELEASE)/.package: $(PACKAGING) $(SOURCES) | $(RELEASE)/pyvenv.cfg
	rm -rf build/source && mkdir build/source
	tar -cf - --exclude=__pycache__ --exclude='*.egg-info' --exclude='*.so' \
		$(PACKAGING) README.md proxy rules $(wildcard LICENSE) | tar -xf - -C build/source
	$(RELEASE)/bin/python $(PIP_INSTALL) ./build/source trustme
	@touch $@
