"""From PTX to native code, through LLVM."""
