"""Stream the elements of stored weights, and write them to safetensors. No torch."""
