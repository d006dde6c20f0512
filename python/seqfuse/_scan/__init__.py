"""How `seqfuse.scan` turns a cell into kernels. docs/internals/scan.md gives the stages."""
