"""The index tensors that Qwen-VL style vision towers derive from their image grid."""
