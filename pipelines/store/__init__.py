"""This package keeps the stages' results, in a folder or on S3."""
