"""A program is traced maths that is ready for a back end. A call runs it on operands, in stages."""
