"""The files that several commands read and write. docs/formats.md describes them."""
