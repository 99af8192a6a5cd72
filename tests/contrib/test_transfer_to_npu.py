from pathlib import Path


def test_a_cuda_program_runs_on_npu(run_python):
    program = f"""
        import sys

        sys.path.append({str(Path(__file__).parent)!r})
        import cuda_program

        cuda_program.main()
    """
    assert run_python(program, TORCH_NPU_DEVICE_COUNT="2") == "passed"
