# Checks of the native library. The Makefile that includes this defines PYTHON, VENV and install.
.PHONY: sanitize neon format-check

NATIVE_OPS := $(addprefix --op ,hswish conv2d pad max_pool2d batch_norm inplace_abn)
NATIVE_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
SANITIZED := LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	PYTHONPATH=$(CURDIR)/tests/native/sanitized OPSPEC_SANITIZED_BUILD=$(CURDIR)/build/sanitize

# Conformance, every vector target and the binding's bad-input tests, under ASan and UBSan.
# The widest convolution takes a hundred times as long when instrumented, hence the timeout.
sanitize: install
	cmake -S native -B build/sanitize -DCMAKE_BUILD_TYPE=Release -DOPSPEC_SANITIZE=ON \
		-DPython_EXECUTABLE="$(abspath $(VENV))/bin/python" \
		-Dpybind11_DIR="$$($(VENV)/bin/python -m pybind11 --cmakedir)"
	cmake --build build/sanitize -j $(NATIVE_JOBS)
	$(SANITIZED) $(VENV)/bin/opspec check native $(NATIVE_OPS) --timeout 600
	$(SANITIZED) $(VENV)/bin/pytest -q --capture=sys tests/native/test_kernels.py \
		tests/native/test_kernel_paths.py tests/native/test_binding.py

# Conformance of the NEON build. Needs g++-aarch64-linux-gnu and qemu-user.
neon: install
	cmake -S tests/native/remote -B build/neon -DCMAKE_BUILD_TYPE=Release -DOPSPEC_WERROR=ON \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/neon -j $(NATIVE_JOBS)
	OPSPEC_SERVER="qemu-aarch64 -L /usr/aarch64-linux-gnu '$(CURDIR)/build/neon/server'" \
		$(VENV)/bin/opspec check tests/native/remote/backend.py:Remote $(NATIVE_OPS)

format-check: install
	$(VENV)/bin/clang-format --dry-run --Werror $$(find native backends tests \
		-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
