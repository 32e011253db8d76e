"""One entry function per rule. A module here is named after its stage, and `jobs` says what each may read."""
