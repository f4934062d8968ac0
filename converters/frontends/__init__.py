"""What every front end shares: checking files, settling inputs and outputs, and proving the export."""
