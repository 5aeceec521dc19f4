"""The objects in manifest.json: their keys, types and defaults.

The field names of the schema classes are the file format, and must not be renamed. A key's default
reproduces the behavior of the models that were saved before the key existed.
"""
