"""The variables that tell the Python engines' compilers where to keep their output.

They are values for `Command.compile_cache_variables`, so `{folder}` stands for the endpoint's folder.
"""

KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "{folder}/inductor",
    "TRITON_CACHE_DIR": "{folder}/triton",  # OpenAI's kernel compiler, not NVIDIA's server
    "FLASHINFER_WORKSPACE_BASE": "{folder}/flashinfer",
}
