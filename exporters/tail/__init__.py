"""From the head's logits to calibrated detections."""
