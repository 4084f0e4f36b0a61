# `make sanitize` runs this file from the repository root.
PYTHON ?= .venv/bin/python
OUT ?= build/sanitizers

.PHONY: all address thread build
all: address thread

# Abseil and Protobuf change their layout when they see __SANITIZE_ADDRESS__, and would no longer
# match TensorFlow's binary. Nor does g++ compile Abseil with the checks for null, and vptr needs
# type information that TensorFlow does not export.
CHECKS = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
    -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute,vptr -U__SANITIZE_ADDRESS__
# These shorten the build. The widest SIMD target of this CPU and the narrowest one remain.
OMITTED_TARGET := $(if $(shell grep -m1 -ow avx512f /proc/cpuinfo),HWY_AVX2,HWY_AVX3)
SPEED = -Og -g1 --param=asan-instrumentation-with-call-threshold=0 \
    -DHWY_BROKEN_TARGETS=$(OMITTED_TARGET)
# Excludes the tests that mostly run Keras or XLA, and those that need the allocator's statistics.
# NVRTC cannot find its own libraries through the sanitizer's `dlopen`.
SLOW = xla or thread_count or one_thread or training_stays or dense_result or moments_decay or \
    one_warning or neither_copied or compiles_with_nvrtc
TESTS ?= tests/tf_ops/step tests/tf_ops/clip/test_kernels.py tests/tf_ops/clip/test_sparse.py \
    tests/keras_opt/step/test_sparse.py tests/keras_opt/state/test_state_dtype.py -k "not ($(SLOW))"

# libstdc++ is preloaded so that the runtime finds `throw`. TensorFlow's memory pools would hide
# the ends of tensors. Python frees little at exit, so tests/large looks for leaks instead.
ADDRESS_PYTHON = CXX="env -u LD_PRELOAD $(CXX)" KERAS_OPT_CXXFLAGS="$(CHECKS) $(SPEED)" \
    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0 \
    UBSAN_OPTIONS=print_stacktrace=1 TF_ENABLE_ONEDNN_OPTS=0 TF_CPU_ALLOCATOR_USE_BFC=false \
    $(PYTHON)

address:
	$(ADDRESS_PYTHON) -m pytest --capture=sys $(TESTS)

# Compiles for both sanitizers, and runs no test.
build: $(OUT)/threads
	$(ADDRESS_PYTHON) -c "import tf_ops"

# The baseline SIMD target alone needs nothing from TensorFlow but Highway's headers.
PACKAGES := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
THREAD_FLAGS = -std=c++17 -O1 -g1 -fsanitize=thread -DHWY_COMPILE_ONLY_STATIC -Itf_ops/cc \
    -isystem $(patsubst %/hwy,%,$(wildcard $(PACKAGES)/tensorflow/include/external/*/hwy))
SOURCES = tests/sanitizers/threads.cc \
    $(filter-out %/targets.cc,$(shell find $(addprefix tf_ops/cc/,cpu core kernels) -name '*.cc'))
OBJECTS = $(SOURCES:%.cc=$(OUT)/%.o)

thread: $(OUT)/threads
	TSAN_OPTIONS=halt_on_error=1 $<

# No call here is on a GPU, so the CUDA back end is not linked.
$(OUT)/threads: $(OBJECTS)
	$(CXX) -fsanitize=thread -no-pie -Wl,--unresolved-symbols=ignore-in-object-files $^ -o $@

$(OUT)/%.o: %.cc
	@mkdir -p $(@D)
	$(CXX) $(THREAD_FLAGS) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d)
