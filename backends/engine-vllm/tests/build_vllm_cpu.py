"""Builds vLLM's own source distribution for an x86-64 CPU. `make vllm-cpu` runs this.

Its build fetches oneDNN and Triton from GitHub. The edits take conda-forge's oneDNN instead, and
the model runner that vLLM uses on Arm, which needs no Triton. The HTTP server, the scheduler, the
LoRA registry and the grammar code are unchanged. A build that was interrupted goes on.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = ("gxx_linux-64=14", "gcc_linux-64=14", "onednn=*=*omp*", "libnuma", "cmake", "ninja")
LIBRARIES = ("numba==0.65.0", "setuptools==78.1.1", "setuptools-scm", "setuptools-rust", "wheel")
LIBRARY = "_C_AVX2"
INSTALL = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode")

# The original writes each call's shape into oneDNN's private structs.
EXECUTE = """auto arguments = memory_cache_;
  for (auto [argument, query] : {std::pair{DNNL_ARG_SRC, dnnl_query_src_md},
                                 std::pair{DNNL_ARG_DST, dnnl_query_dst_md}}) {
    dnnl_memory_t shaped;
    dnnl::error::wrap_c_api(
        dnnl_memory_create(
            &shaped, dnnl_primitive_desc_query_md(matmul.get_primitive_desc(), query, 0),
            default_engine().get(), arguments[argument].get_data_handle()),
        "could not shape a matmul's argument");
    arguments[argument] = dnnl::memory(shaped);
  }
  matmul.execute(default_stream(), arguments);"""
RUNNER = f"""
    target_sources({LIBRARY} PRIVATE
        csrc/cpu/block_table.cpp csrc/cpu/input_batch.cpp csrc/cpu/topk_topp_sampler.cpp)
    target_compile_definitions({LIBRARY} PRIVATE VLLM_STANDALONE_CPU_MRV2)
    target_precompile_headers({LIBRARY} PRIVATE <torch/all.h>)
"""
# vLLM picks its library and kernels by asking torch, and only the AVX2 library is built.
ONLY_AVX2 = """
for _feature in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{_feature}_supported", lambda: False)"""
# For each file: a pattern, and what replaces it.
EDITS = {
    "cmake/cpu_extension.cmake": [
        (r"FetchContent_MakeAvailable\(oneDNN\)", "find_package(dnnl REQUIRED)"),
        (r"target_include_directories\(\s+dnnl_ext[^)]+\)", ""),
        (r"\(dnnl_ext dnnl torch\)", "(dnnl_ext DNNL::dnnl torch)"),
        (rf"define_extension_target\(\s+{LIBRARY}\s[^)]+\)", rf"\g<0>{RUNNER}"),
    ],
    # Only to build sooner.
    "csrc/cpu/generate_cpu_attn_dispatch.py": [
        (r"(?m)^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64, 128]"),
        (r"(?m)^(HEAD_DIMS_16|ISA_FOR_FP8) = .*", r"\1 = []"),
    ],
    "csrc/cpu/dnnl_helper.h": [(r"dnnl::impl::memory_storage_t\*", "dnnl_memory*")],
    "csrc/cpu/dnnl_helper.cpp": [
        (r'#include "common/memory(_desc)?\.hpp"', ""),
        (r"dnnl::impl::memory_storage_t\*", "dnnl_memory*"),
        (r"memory_ptr->memory_storage\(\)", "memory_ptr"),
        (r"const_cast<dnnl_memory_desc\*>\(memory_ptr->md\(\)\)", "nullptr"),
        (r"(\w+_storage)->set_data_handle\(", r"dnnl_memory_set_data_handle(\1, "),
        (r"\w_mem_desc->(dims|format_desc).*;", ""),
        (r"matmul\.execute\(default_stream\(\), memory_cache_\);", EXECUTE),
    ],
    # The original copies an adapter for each token. Applying every adapter and choosing is faster.
    "vllm/lora/ops/torch_ops/lora_ops.py": [
        (r"(lora_b_weights)\[lora_indices_tensor\.clamp\(min=0\)\]", r"\1"),
        (
            r'torch\.einsum\("bi, boi -> bo", inputs, selected_loras\)',
            'torch.einsum("bi, loi -> blo", inputs, selected_loras)'
            "[torch.arange(len(inputs)), lora_indices_tensor.clamp(min=0)]",
        ),
    ],
    "vllm/platforms/cpu.py": [
        (r"(?m)^logger = init_logger.*", rf"\g<0>{ONLY_AVX2}"),
        (r'raise RuntimeError\("vLLM on x86 CPUs requires Triton.*', "pass"),
        (r"(return not HAS_TRITON) and cls\.get_cpu_architecture\(\) != CpuArchEnum\.X86", r"\1"),
    ],
}
# oneDNN needs the compiler's libstdc++, which the loader reads only as a process starts.
# vLLM asks for tcmalloc on a CPU. With these settings glibc reuses large blocks too.
PROGRAM = """#!/bin/sh
export LD_PRELOAD="{env}/tools/lib/libstdc++.so.6"
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000
export VLLM_CPU_KVCACHE_SPACE="${{VLLM_CPU_KVCACHE_SPACE:-1}}"
exec "{env}/bin/python" -m vllm.entrypoints.cli.main "$@"
"""


def run(*command: object, **env: str) -> None:
    subprocess.run([str(part) for part in command], check=True, env=os.environ | env)


def edit(source: Path) -> None:
    for name, edits in EDITS.items():
        text = (source / name).read_text(encoding="utf-8")
        for pattern, replacement in edits:
            text, count = re.subn(pattern, replacement, text)
            if not count:
                sys.exit(f"vLLM's {name} no longer has `{pattern}`: update EDITS in {__file__}")
        (source / name).write_text(text, encoding="utf-8")


def fetch(env: Path, version: str) -> None:
    """pip unpacks the source, and then fails to read its metadata, which we do not need."""
    with tempfile.TemporaryDirectory(dir=env) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=vllm"]
        pip += ["--no-build-isolation", "--no-clean", f"--dest={scratch}", f"vllm=={version}"]
        done = subprocess.run(
            pip, env=os.environ | {"TMPDIR": scratch}, capture_output=True, text=True, check=False
        )
        if not (found := list(Path(scratch).glob("pip-download-*/vllm*/csrc"))):
            sys.exit(f"pip did not unpack the source of vLLM {version}:\n{done.stderr}")
        edit(found[0].parent)
        found[0].parent.rename(env / "src")


def compile_library(env: Path, jobs: int) -> None:
    tools = env / "tools"
    if not (tools / "bin/ninja").exists():
        channel = ("--override-channels", "--channel=conda-forge")
        run("micromamba", "create", "--quiet", "--yes", f"--prefix={tools}", *channel, *TOOLS)
    settings = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PYTHON_EXECUTABLE": env / "bin/python",
        "CMAKE_CXX_COMPILER": tools / "bin/x86_64-conda-linux-gnu-g++",
        "CMAKE_PREFIX_PATH": tools,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
        "CMAKE_CXX_FLAGS": f"-isystem {tools}/include",
        "CMAKE_MODULE_LINKER_FLAGS": f"-L{tools}/lib -Wl,-rpath,{tools}/lib",
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
    }
    path = f"{tools}/bin:{os.defpath}"
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", env / "src", "-B", env / "build", "-G", "Ninja", *defines, PATH=path)
    run("ninja", "-C", env / "build", f"-j{jobs}", LIBRARY, PATH=path)


def install_libraries(env: Path, torch: str) -> None:
    (overrides := env / "overrides.txt").write_text(f'{torch}\ntriton; sys_platform == "never"\n')
    wanted = ("-r", env / "src/requirements/common.txt", torch, *LIBRARIES)
    run(*INSTALL, f"--python={env}", *wanted, f"--override={overrides}")


def install_vllm(env: Path, version: str) -> None:
    # With no cargo on PATH, the optional Rust front end is skipped.
    run(
        *(*INSTALL, f"--python={env}", "--no-deps", "--no-build-isolation", env / "src"),
        PATH=f"{env}/bin:{os.defpath}",
        VLLM_TARGET_DEVICE="empty",
        VLLM_VERSION_OVERRIDE=f"{version}+cpu",
    )
    (package,) = env.glob("lib/python*/site-packages/vllm")
    shutil.copy(env / f"build/{LIBRARY}.abi3.so", package)
    (env / "bin/vllm").write_text(PROGRAM.format(env=env))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", type=Path, help="a virtual environment that has torch")
    parser.add_argument("version", help="vLLM's")
    parser.add_argument("torch", help="the requirement that holds torch to its installed version")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    folder = args.env.resolve()
    if not (folder / "src").exists():
        fetch(folder, args.version)
    install_libraries(folder, args.torch)
    compile_library(folder, args.jobs)
    install_vllm(folder, args.version)
