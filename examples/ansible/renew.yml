# Installs kubetrust on each control-plane node, and renews the certificates that are due or differ from the settings.
# docs/guides/ansible.md describes the variables.
- name: Keep the control plane's certificates current
  hosts: control_plane
  become: true
  gather_facts: false
  # A renewal restarts components. So take one node at a time, and stop at the first failure.
  serial: 1
  any_errors_fatal: true
  vars:
    installed: "{{ kubetrust_path | default('/usr/local/bin/kubetrust') }}"
    renew_arguments: >-
      {{ ['renew', '--converge', '--output=json', '--validity=' ~ kubetrust_validity | default('1y')]
         + (['--key-type=' ~ kubetrust_key_type] if kubetrust_key_type is defined else [])
         + (['--dry-run'] if ansible_check_mode else [])
         + kubetrust_extra_arguments | default([]) }}

  tasks:
    - name: Install the air-gap file
      ansible.builtin.copy:
        src: "{{ kubetrust_file }}"
        dest: "{{ installed }}"
        owner: root
        group: root
        mode: "0755"

    - name: Run kubetrust
      block:
        # Check mode has installed nothing, so it runs a temporary copy. /tmp is avoided, since it is often noexec.
        - name: Make a temporary folder for check mode
          ansible.builtin.tempfile:
            state: directory
            path: /var/lib
            prefix: kubetrust-check-
          register: temporary
          when: ansible_check_mode
          check_mode: false
          changed_when: false

        - name: Copy the air-gap file there
          ansible.builtin.copy:
            src: "{{ kubetrust_file }}"
            dest: "{{ temporary.path }}/kubetrust"
            mode: "0700"
          when: ansible_check_mode
          check_mode: false
          changed_when: false

        - name: Renew the certificates
          ansible.builtin.command:
            argv: "{{ [temporary.path ~ '/kubetrust' if ansible_check_mode else installed] + renew_arguments }}"
          environment: "{{ {'KUBETRUST_RUNTIME_DIR': temporary.path} if ansible_check_mode else {} }}"
          register: renewal
          check_mode: false
          # If kubetrust could not start, there is no JSON. After some failures hasChanges is null, for "unknown".
          failed_when: not renewal.stdout.startswith('{')
          changed_when: renewal.stdout.startswith('{') and (renewal.stdout | from_json).hasChanges != false

        # Standard error has each warning with its fix, and also the restarts that are still pending.
        - name: Show the plan and the warnings
          ansible.builtin.debug:
            msg: "{{ lines }}"
          vars:
            result: "{{ renewal.stdout | from_json }}"
            lines: "{{ result.plan | default([]) + result.leftOver | default([]) + renewal.stderr_lines }}"
          when: lines | length > 0

        - name: Stop if kubetrust failed
          ansible.builtin.fail:
            msg: "{{ (renewal.stdout | from_json).error }}"
          when: renewal.rc != 0

      always:
        - name: Remove the temporary folder
          ansible.builtin.file:
            path: "{{ temporary.path }}"
            state: absent
          when: temporary.path is defined
          check_mode: false
          changed_when: false
