"""Steps whose state is a matrix. A tile of it stays in registers or in L1 for the whole sequence."""
