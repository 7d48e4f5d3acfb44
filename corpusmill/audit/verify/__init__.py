"""The checks of `corpusmill verify`. They share no filter, mask or formula with the code that they audit."""
