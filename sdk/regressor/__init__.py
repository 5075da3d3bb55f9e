"""Temperature without labels: domains, training, validation and conversion to ONNX."""
