"""This package runs and cuts an SSD that is a GraphDef."""
