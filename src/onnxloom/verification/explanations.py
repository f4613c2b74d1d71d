"""What the report says of each cause: the fault, and the experiment that confirmed it."""

TEXTS = {
    "order": "The file takes the table's columns by position, and the estimator by name. In the estimator's order "
    "these rows get other answers. repair() stores the names.",
    "codes": "The file gets the values of pandas categories, where the estimator uses their codes. Given the codes, "
    "these rows get other answers. repair() stores them.",
    "input": "The file's input is float32, and the table has more digits. Given the rounded table, the estimator "
    "changes its answer too. If repair() cannot mend that, onnxloom.convert writes a file for float64.",
    "carried": "This step differs only by float32 rounding, which a later step turns into another answer: given the "
    "file's values, the estimator changes its answer too.",
    "threshold": "A value lies within float32 rounding of a threshold. Moved by a few millionths either way, these "
    "rows agree.",
    "size": "The difference is no more than float32 loses in results of this size. Allow for it with rtol.",
    "float64": "The file loses precision in float32. Run in float64, it agrees on these rows.",
    "gaps": "The file treats missing values differently. With their gaps filled in, these rows agree.",
    "directions": "The file's trees send missing values the wrong way. Made to do the same, the estimator's trees "
    "give the file's answers.",
    "rare": "The file treats rare or unknown categories differently. With a common one instead, these rows agree.",
    "tokens": "The file splits text into other words than the vectorizer does. Cut down to the vectorizer's own ASCII "
    "words, these rows agree.",
    "sublinear": "For sublinear_tf the file takes log(1 + count), and the estimator 1 + log(count). Made to do the "
    "same, the estimator gives the file's answers. onnxloom.convert writes it rightly.",
    "stop words": "The file leaves stop words in, so it misses the n-grams that reach across them. Made to do the "
    "same, the estimator gives the file's answers. onnxloom.convert writes it rightly.",
    "indicator": "The file lacks the columns of add_indicator, so a later node gets just so many too few: {error} "
    "onnxruntime may give wrong answers in place of an error. onnxloom.convert writes them.",
    "sets": "The estimator's trees split on sets of categories, which the file's lack. With the trees rewritten, "
    "these rows agree.",
    "trees": "The file's trees, or what follows them, are not the estimator's. With the trees rewritten, these rows "
    "agree. Check that the file was exported from this very estimator.",
    "steps": "The file takes the nearest point of an isotonic calibration, where the estimator interpolates. Made to "
    "do the same, the estimator gives the file's answers. onnxloom.convert writes it rightly.",
    "response": "The file calibrates probabilities, where the estimator calibrates raw scores. Made to do the same, "
    "the estimator gives the file's answers. onnxloom.convert writes it rightly.",
    "uniform": "The file ignores weights='distance'. With uniform weights, the estimator gives the file's answers.",
    "squared": "The file weights neighbours by the square of their distance. Made to do the same, the estimator gives "
    "the file's answers.",
    "sign": "The file's scores are the estimator's with the opposite sign. An SVC of two classes and no probabilities "
    "is exported so: its labels are right, but its scores rank the rows in reverse.",
    "labels": "The file picks another label than predict does, and no score that was compared differs.",
    "unknown": "This is the first step to differ on these rows. No cause that was tried explains it.",
}
