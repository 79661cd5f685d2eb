"""`.cu` programs on the stand-in runtime, and the cache of what is compiled."""

import ctypes
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rotadj_emulator import CompileError, NotEmulatedError, _cache, run_program
from rotadj_emulator._cards import CARDS
from rotadj_emulator._cpp import building, toolchain

CALLS = Path(__file__).with_name("runtime_calls.cu")


@pytest.mark.parametrize(
    "part",
    [
        "errors",
        "pitched",
        "properties",
        "threads",
        "streams",
        "products",
        "called_back",
        "host_atomic",
        "graph_memory",
        "product_types",
        "capture_modes",
        "two_devices",
    ],
)
def test_a_part_of_the_runtime(part):
    assert run_program(CALLS, [part]) == 0


def test_symbols_and_the_order_of_printing(capfd):
    assert run_program(CALLS, ["symbols"]) == 0
    assert capfd.readouterr().out == "host 5\ndevice 6\nhost 7\n"


@pytest.mark.parametrize(
    ("part", "kind", "line", "words"),
    [
        ("overrun", "out of bounds", "x[threadIdx.x] = value", "thread (4, 0, 0)"),
        ("host_load", "out of bounds", "x[n]", "the host reads 4 bytes at byte 4 of an array"),
        ("host_copy", "out of bounds", "memcpy(", "the host writes"),
        ("unordered_streams", "race", "cudaMemcpyAsync(pinned", "`fill`"),
        ("staged_copy", "race", "on_device(FOUR, 4), 1", "`copy from host to device`"),
        ("early_use", "race", "(y, 2)", "`allocate`"),
        ("hasty_host", "race", "pinned[3]", "the host reads byte 12"),
        ("host_update", "race", "*total += 10", "`count_up`"),
        ("failed_assertion", "trap", "assert(value > 0)", "fails to assert"),
    ],
)
def test_a_hazard_names_its_line(seen, part, kind, line, words):
    assert run_program(CALLS, [part]) == 0
    (hazard,) = seen.take()
    assert (hazard.kind, hazard.file, words in str(hazard)) == (kind, str(CALLS), True), hazard
    assert line in CALLS.read_text().splitlines()[hazard.line - 1]


def test_cublas_reads_each_argument_where_it_should_lie(seen):
    assert run_program(CALLS, ["product_pointers"]) == 0
    assert [(each.kind, each.place) for each in seen.take()] == [
        ("out of bounds", "at the pointers to A"),
        ("out of bounds", "at alpha, in the host pointer mode"),
        ("uninitialised", "at C"),
        ("out of bounds", "at beta, in the device pointer mode"),
    ]


@pytest.mark.parametrize("is_per_thread", [False, True])
def test_a_thread_s_default_stream_waits_for_no_other(seen, tmp_path, is_per_thread):
    (source := tmp_path / "main.cpp").write_text(
        "#define CUDA_API_PER_THREAD_DEFAULT_STREAM\n" * is_per_thread
        + """#include <cuda_runtime_api.h>
        int main() {
            void* x; cudaStream_t other; int got;
            cudaMalloc(&x, 4), cudaStreamCreate(&other), cudaMemsetAsync(x, 1, 4, other);
            return cudaMemcpy(&got, x, 4, cudaMemcpyDeviceToHost);
        }"""
    )
    assert run_program(source) == 0
    assert [each.kind for each in seen.take()] == ["race"] * is_per_thread


def test_a_missing_function_and_a_crash(seen):
    assert run_program(CALLS, ["texture"]) == 0
    assert list(map(str, seen.take())) == [
        "cannot emulate the CUDA function cudaDestroyTextureObject"
    ]
    assert run_program(CALLS, ["crash"]) == -signal.SIGABRT


def test_only_a_change_is_compiled(tmp_path, monkeypatch):
    (header := tmp_path / "my status.h").write_text("#define STATUS 5")
    (source := tmp_path / "main.cpp").write_text(
        '#include "my status.h"\nint main() { return STATUS; }'
    )
    assert run_program(source) == 5
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "make", lambda *_, **__: pytest.fail("it was compiled again"))
        assert run_program(source) == 5
    header.write_text("#define STATUS 6")
    assert run_program(source) == 6
    header.write_text("")
    with pytest.raises(CompileError, match=r"main.cpp:2:\d+: error: .STATUS. was not declared"):
        run_program(source)


def _repoint(folder):
    (folder / "config.h").unlink(missing_ok=True)
    (folder / "config.h").symlink_to(folder / "two.h")


@pytest.mark.parametrize(
    ("found_by", "edit"),
    [
        ("-isystem", lambda folder: (folder / "inc/config.h").write_text("#define STATUS 2")),
        ("environment", lambda folder: (folder / "inc/config.h").write_text("#define STATUS 2")),
        ("-I", lambda folder: (folder / "config.h").write_text("#define STATUS 2")),
        ("-I", lambda folder: (folder / "marker.h").touch()),
        ("link", _repoint),
    ],
    ids=["system header", "environment", "shadowing header", "__has_include", "symlink"],
)
def test_no_edit_runs_the_old_program(tmp_path, monkeypatch, found_by, edit):
    (tmp_path / "inc").mkdir()
    (tmp_path / "inc/config.h").write_text("#define STATUS 1")
    (tmp_path / "two.h").write_text("#define STATUS 2")
    (source := tmp_path / "main.cpp").write_text(
        '#include "config.h"\nint main() {\n#if __has_include("marker.h")\nreturn 2;\n#endif\n'
        "return STATUS; }"
    )
    flags = [found_by, str(tmp_path / "inc")] * found_by.startswith("-")
    if found_by == "environment":
        monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path / "inc"))
    if found_by == "link":
        (tmp_path / "config.h").symlink_to(tmp_path / "inc/config.h")
    assert run_program(source, [], flags) == 1
    edit(tmp_path)
    assert run_program(source, [], flags) == 2


@pytest.mark.parametrize("side", ["ifdef", "ifndef"])
def test_both_passes_of_nvcc_count(tmp_path, side):
    (source := tmp_path / "main.cu").write_text(f'#{side} __CUDA_ARCH__\n#include "a.h"\n#endif')
    command, digests = building.compile_command(source, [], by_nvcc=True), set()
    for text in ("int a;", "int b;", "int a;"):
        (tmp_path / "a.h").write_text(text)
        digests.add(building.read_by(command)[0])
    assert len(digests) == 2


@pytest.mark.parametrize(("compiled", "left"), [(1, 2), (2, 1)])
def test_a_save_during_the_compile(tmp_path, monkeypatch, compiled, left):
    def save(status):
        source.write_text(f"int main() {{ return {status}; }}")

    def make(*args, **kwargs):
        save(compiled)
        plain(*args, **kwargs)
        save(left)

    source, plain = tmp_path / "main.cpp", toolchain.make
    save(1)
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "make", make)
        assert run_program(source) == compiled
    assert run_program(source) == left


def test_a_changed_archive_is_linked_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    Path("main.cpp").write_text("int status(); int main() { return status(); }")
    for status in (1, 2):
        Path("own.cpp").write_text(f"int status() {{ return {status}; }}")
        subprocess.run("g++ -c -fPIC own.cpp && ar r libown.a own.o", shell=True, check=True)
        assert run_program("main.cpp", [], ["-lown"]) == status


def test_device_code_is_linked_across_files(tmp_path, seen):
    (other := tmp_path / "other.cu").write_text("""
        __device__ int counter = 5;
        __constant__ int step;
        static __device__ int own = 100;
        namespace { __managed__ int calls; }
        static __global__ void set_own(int value) { own = value; }
        __device__ int total(int* x) { return counter + step + own + x[calls]; }
        void prepare(int at) { set_own<<<1, 1>>>(200); cudaDeviceSynchronize(); calls = at; }
    """)
    (source := tmp_path / "main.cu").write_text("""
        extern __device__ int counter;
        extern __constant__ int step;
        static __device__ int own = 10;
        __device__ int total(int*);
        void prepare(int);
        __global__ void get(int* x) { counter += 1; *x = total(x) + own; }
        int main(int count, char**) {
            int *x, got = 3;
            cudaMalloc(&x, 4), cudaMemset(x, 0, 4), cudaMemcpyToSymbol(step, &got, 4);
            prepare(count - 1);
            get<<<1, 1>>>(x);
            cudaMemcpy(&got, x, 4, cudaMemcpyDeviceToHost);
            return got;
        }
    """)
    assert run_program(source, [], ["-rdc=true", str(other)]) == 6 + 3 + 200 + 10
    run_program(source, ["overrun"], ["-dc", str(other)])
    assert [(each.kind, each.file) for each in seen.take()] == [("out of bounds", str(other))]


def test_the_cache_is_bounded_and_mends_itself(tmp_path, monkeypatch):
    def build(target):
        built.append(target.write_bytes(bytes(400)))

    built = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_cache, "MOST_BYTES", 1000)
    paths = [_cache.stored(key, ".o", build) for key in range(4)]
    assert (sum(map(Path.exists, paths)), paths[3].exists()) == (2, True)
    paths[3].write_bytes(b"damaged")
    assert (_cache.stored(3, ".o", build).stat().st_size, len(built)) == (400, 5)


@pytest.mark.parametrize(
    ("flags", "card", "target"),
    [
        ("-O3", "a100", "80"),
        ("-O3 -arch sm_86", "h100", "86"),
        ("-O3 -arch=sm_90a -o out", "h100", "90a"),
        (
            "-gencode arch=compute_70,code=sm_70 -O3 -gencode=arch=compute_90,code=sm_90",
            "a100",
            "75",
        ),
        ("--gpu-architecture=sm_120 -O3 -G", "h100", "90"),
        ("-O3 -arch=native", "h100", "90"),
    ],
)
def test_the_user_s_targets(flags, card, target):
    kept = toolchain.for_card(flags.split(), CARDS[card])[:2]
    assert kept == ["-O3", f"-gencode=arch=compute_{target},code=compute_{target}"]


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(NotEmulatedError, match=r"install g\+\+"):
        run_program(CALLS)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(NotEmulatedError, match="install the extra cuda13"):
        toolchain.nvcc()


@pytest.mark.slow
def test_a_library_with_nvidia_s_runtime_is_refused(seen, tmp_path):
    (tmp_path / "own.cu").write_text(
        'extern "C" int wait_for_it() { return cudaDeviceSynchronize(); }'
    )
    flags = "-shared", "-Xcompiler=-fPIC", "own.cu", "-o", "libown.so"
    subprocess.run([toolchain.nvcc(), *flags], cwd=tmp_path, check=True)
    assert ctypes.CDLL(tmp_path / "libown.so").wait_for_it() != 0
    assert "NVIDIA's own CUDA runtime, which libown.so was built with" in str(seen.take()[0])


@pytest.mark.exhaustive
def test_thrust_and_cub(tmp_path):
    (source := tmp_path / "sums.cu").write_text("""
        #include <cub/cub.cuh>
        #include <thrust/device_vector.h>
        #include <thrust/scan.h>
        #include <thrust/sequence.h>
        #include <thrust/sort.h>
        struct ByRemainder {
            __device__ bool operator()(int a, int b) const { return a % 7 < b % 7; }
        };
        int main() {
            thrust::device_vector<int> x(20000), sum(1);
            thrust::sequence(x.begin(), x.end(), 19999, -1);
            thrust::sort(x.begin(), x.end(), ByRemainder());  // This is CUB's merge sort.
            thrust::sort(x.begin(), x.end());
            thrust::inclusive_scan(x.begin(), x.end(), x.begin());
            size_t room = 0;
            cub::DeviceReduce::Sum(nullptr, room, x.begin(), sum.begin(), 4);
            thrust::device_vector<char> scratch(room);
            cub::DeviceReduce::Sum(scratch.data().get(), room, x.begin(), sum.begin(), 4);
            return !(x[19999] == 19999 * 10000 && sum[0] == 10);
        }
    """)
    assert run_program(source) == 0


@pytest.mark.slow
def test_a_function_of_cublas_is_refused_only_when_it_is_called(tmp_path, seen):
    (source := tmp_path / "handles.cu").write_text("""
        #include <cublasLt.h>
        int main(int count, char**) {
            cublasLtHandle_t light;
            cublasHandle_t plain;
            if (cublasLtCreate(&light) || cublasCreate(&plain)) return 1;
            float x = 1;
            if (count > 1) cublasSscal(plain, 1, &x, &x, 1);
            return cublasLtDestroy(light);
        }""")
    assert (run_program(source), seen.take()) == (0, [])
    run_program(source, ["call"])
    assert list(map(str, seen.take())) == ["cannot emulate the CUDA function cublasSscal"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "function"), [("cusparse", "cusparseCreate"), ("cusolverDn", "cusolverDnCreate")]
)
def test_a_function_of_another_library_is_refused_by_name(tmp_path, header, function):
    (source := tmp_path / "other.cu").write_text(
        f"#include <{header}.h>\nint main() {{ {header}Handle_t h; return {function}(&h); }}"
    )
    with pytest.raises(NotEmulatedError, match=function):
        run_program(source)
