"""These pydantic models are the settings that the model stages read. Nothing here imports an ML library."""
