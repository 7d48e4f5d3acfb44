from corpusmill.evaluate.training import Budget as Budget
