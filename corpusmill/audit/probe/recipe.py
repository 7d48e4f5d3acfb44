from corpusmill.evaluate.probe.recipe import probe as probe
