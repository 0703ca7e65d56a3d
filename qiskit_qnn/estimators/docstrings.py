"""The parts of ``help()`` that the classifier and the regressor share.

Each is indented to stand inside a class's docstring.
"""

SHARED_PARAMETERS = """\
encoding : {"reuploading", "angle", "amplitude"} or QuantumCircuit, default="reuploading"
        How features enter the circuit. "reuploading" gives each qubit, in each layer, an angle
        that is a trained sum of all the features. "angle" is one ``rx`` for each feature, on a
        qubit of its own. "amplitude" pads and normalises a row, and makes it the state.
    ansatz : {"linear", "strongly_entangling", "separable"}, QuantumCircuit or None
        One trainable layer, which is repeated ``n_layers`` times. The named ones are ``rz ry rz``
        on every qubit, followed by a chain of CZ (the default), a ring of CX, or nothing. Your
        own may upload the features again. With None, the encoding is the whole model.
    input_params : list of Parameter or str, optional
        The parameters of your circuits that are features, in column order. All others are
        weights. By default they are all of the encoding's, by the numbers in their names.
    feature_range : (float, float) or None, default=(0, π)
        The range that "angle" and your own encoding scale the features to. None leaves them as
        they are.
    n_qubits : int, optional
        The circuit's width. Your own circuits and "angle" fix it.
    n_layers : int, optional
        The number of layers. For your own ansatz, the default is 1.
    observables : SparsePauliOp or a list of them, optional
        What is measured and passed to the head. By default, Z on each qubit.
    initial_weights : array-like, optional
        Where training starts: the circuit's weights, or a whole row of ``weights_``, or all its
        rows. By default they are random.
    optimizer : {"gauss_newton", "adam", "sgd", "nesterov", "adagrad", "spsa", "lbfgs"}, optional
        The update rule. By default it is "gauss_newton", which needs few jobs, on a backend with
        shots. It is "adam" on "exact", or if you give ``learning_rate``, ``momentum`` or a
        ``batch_size`` under 4.
    learning_rate : float, optional
        The step size. One that you give stays constant, and a chosen one decays.
    momentum : float, optional
        Nesterov's momentum, or Adam's β₁.
    batch_size : int, optional
        The most rows in one step.
    epochs : int, optional
        The number of passes over the training rows.
    max_steps : int, optional
        The most steps to take. With ``epochs`` too, training ends at whichever comes first.
    shots : int, optional
        Shots for each shifted circuit in training, in each measurement basis.
    predict_shots : int, optional
        Shots for each row in prediction, in each measurement basis. By default, 1,024.
    validation_fraction : float, optional
        The fraction of rows that is held out. The model keeps the weights that score best on them.
    patience : int, optional
        Stop after this many epochs without progress on the validation rows.
    alpha : float, optional
        The strength of the L2 penalty on the weights. It is divided by the number of rows.
    feature_noise : float, optional
        The standard deviation of noise that is added to the scaled features in training. By
        default, 0.
    initial_slopes : float, optional
        With "reuploading", the standard deviation of the features' starting weights. Larger
        values find wavier shapes.
    budget_seconds : float, optional
        Plan the fit to spend at most this many QPU seconds, on an IBM device or its rehearsal.
        The spending cap in ``backends.toml`` still holds.
    budget_shots : int, optional
        Plan the fit to spend at most this many shots.
    warm_start : bool, default=False
        Whether ``fit`` goes on from the last fit's weights, which may be from another backend.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, optional
        Seeds the starting weights, the batches and a simulator's shots, so that a fit repeats.
    backend : str, dict or BackendV2, optional
        Where to run: the name of an entry in ``backends.toml``, such as "exact", "aer", "fake_fez"
        or "ibm", a dict of an entry's keys, or a Qiskit backend. By default, that file's default
        entry.
    checkpoint : str or path-like, optional
        A folder to save progress in, so that repeating an interrupted fit resumes it. Paid
        backends always have one."""

SHARED_ATTRIBUTES = """\
weights_ : ndarray of shape (models, weights)
        The circuit's weights, in the order of ``w`` in ``circuit_``, and then the head's. There is
        one row, unless a classifier has several binary models.
    n_weights_ : WeightCounts
        How many weights are gate angles (``.circuit``), and how many are ``.classical``.
    scaler_ : Scaler
        The scaling before the circuit: ``scaler_.transform(X)`` gives its parameters ``x``.
    circuit_ : QuantumCircuit
        The circuit, over the scaled features ``x`` and the weights ``w``.
    head_ : FittedHead
        The map from the circuit's outputs to the scores.
    history_ : list of dict
        For each step: ``step``, ``loss``, ``validation_score``, ``validation_loss``,
        ``gradient_norm``, ``shots`` and ``job_id``. What wasn't measured is None.
    usage_ : Usage
        The ``jobs``, ``circuits``, ``shots`` and ``qpu_seconds`` of the latest fit.
    n_iter_ : int
        The number of steps taken, those of earlier warm starts included.
    n_features_in_ : int
        The number of features that ``fit`` saw.
    feature_names_in_ : ndarray of str
        Their names. It exists only if ``X`` had names for its columns.
    trial_score_ : float or None
        The chosen model's accuracy or R² in the short trials, or None if none was made.
    n_qubits_, n_layers_, alpha_, initial_slopes_, feature_noise_
        The model's settings that were used, whether given or chosen.
    optimizer_, learning_rate_, momentum_, batch_size_, epochs_, max_steps_
        The schedule that was used.
    shots_, validation_fraction_
        The shots of a shifted circuit, and the fraction of rows that was held out."""
