from corpusmill.corpora.stored import Stored, npz_array, pt_array

__all__ = ["Stored", "npz_array", "pt_array"]
