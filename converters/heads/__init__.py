"""Detection heads: box decoding, NMS, and comparing sets of detections."""
