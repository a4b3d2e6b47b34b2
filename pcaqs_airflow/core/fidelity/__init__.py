"""How closely a sample resembles its source, and how closely chance alone would let it."""
