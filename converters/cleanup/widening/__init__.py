"""These passes bring a model that was stored in float16, or quantized for a CPU, back to float32."""
