"""A virtual GPU: it executes PTX on the CPU, under a sanitizer, behind a stand-in CUDA driver.

library -> adapters -> driver -> gpu -> launch -> compiled kernel -> runtime
"""
