"""Go to a wider precision when 16 bits overflow, also where the overflow ends in zeros."""
