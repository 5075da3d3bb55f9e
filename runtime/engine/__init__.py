"""TensorRT engines: building, describing and verifying them."""
