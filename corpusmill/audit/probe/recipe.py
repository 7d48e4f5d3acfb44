from corpusmill.evaluate.probe import probe as probe
