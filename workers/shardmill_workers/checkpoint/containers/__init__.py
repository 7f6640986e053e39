"""Files that hold named tensors, read and written: torch files, DCP and safetensors."""
